# A cast worker for NVIDIA GPUs. From the repository's root:
#   docker build -f docker/worker.Dockerfile -t statehouse-worker .

FROM rust:1.95-bookworm AS rust

FROM python:3.11-bookworm AS build
# The wheel brings libtorch and the CUDA libraries. Its version must be the one that the `tch` crate binds.
RUN pip install --no-cache-dir --target /opt/torch torch==2.11.0 numpy==2.4.6
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup \
    CARGO_HOME=/usr/local/cargo \
    PATH=/usr/local/cargo/bin:$PATH \
    PYTHONPATH=/opt/torch \
    LIBTORCH_USE_PYTORCH=1
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,id=statehouse-worker,target=/source/target \
    cargo build --locked --release --features torch && cp target/release/statehouse /statehouse

FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data
# No Python is needed. libtorch finds the CUDA libraries by their place beside it.
COPY --from=build /opt/torch/nvidia /opt/torch/nvidia
COPY --from=build /opt/torch/torch/lib /opt/torch/torch/lib
COPY --from=build /statehouse /usr/local/bin/statehouse
USER 10001:10001
# Some clusters mount the driver in /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/opt/torch/torch/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    STATEHOUSE_DATA_DIR=/data \
    STATEHOUSE_DEVICE=cuda:0 \
    STATEHOUSE_LOG_FORMAT=json
VOLUME /data
ENTRYPOINT ["statehouse"]
CMD ["worker"]
