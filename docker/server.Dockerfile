# The server, with CPU workers. From the repository's root:
#   docker build -f docker/server.Dockerfile -t statehouse .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,id=statehouse-server,target=/source/target \
    cargo build --locked --release && cp target/release/statehouse /statehouse

FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data
COPY --from=build /statehouse /usr/local/bin/statehouse
USER 10001:10001
ENV STATEHOUSE_DATA_DIR=/data \
    STATEHOUSE_LISTEN=0.0.0.0:8080 \
    STATEHOUSE_AUTH=true \
    STATEHOUSE_LOG_FORMAT=json
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=30s CMD ["curl", "-fsS", "http://127.0.0.1:8080/readyz"]
ENTRYPOINT ["statehouse"]
CMD ["serve"]
