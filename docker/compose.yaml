# A server on Postgres and S3, on one machine. `--profile gpu` adds a CUDA worker. See docs/operations.md.
name: statehouse

x-keys: &keys
  AWS_ACCESS_KEY_ID: statehouse
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set S3_SECRET}

x-storage: &storage
  <<: *keys
  AWS_ENDPOINT: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  STATEHOUSE_STORE_URL: s3://statehouse
  STATEHOUSE_DATABASE_URL: postgres://statehouse:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}@postgres/statehouse

x-statehouse: &statehouse
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Longer than --shutdown-timeout.
  stop_grace_period: 330s
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

services:
  server:
    <<: *statehouse
    image: statehouse
    build: { context: .., dockerfile: docker/server.Dockerfile }
    environment:
      <<: *storage
      STATEHOUSE_WORKERS: ${CPU_WORKERS:-1}
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["spool:/data"]

  gpu-worker:
    <<: *statehouse
    profiles: [gpu]
    image: statehouse-worker
    build: { context: .., dockerfile: docker/worker.Dockerfile }
    environment: *storage
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: statehouse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, statehouse]
      interval: 2s
      retries: 30
    volumes: ["postgres:/var/lib/postgresql"]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: >-
      server -s3 -dir=/data -ip=s3 -ip.bind=0.0.0.0 -volume.max=0
      -master.volumeSizeLimitMB=1024 -master.peers=none -master.telemetry=false
    environment: *keys
    volumes: ["objects:/data"]

  # Makes the bucket, and has every write to it synced, which SeaweedFS does not do by itself.
  bucket:
    image: chrislusf/seaweedfs:4.18
    depends_on: [s3]
    restart: on-failure
    entrypoint: [sh, -ec]
    command:
      - |
        run() { echo "$$1" | weed shell -master=s3:9333 -filer=s3:8888; }
        run s3.bucket.list | grep -q statehouse || run "s3.bucket.create -name statehouse"
        run "fs.configure -locationPrefix=/buckets/statehouse/ -fsync -apply" | grep '"fsync": *true'
        run s3.bucket.list | grep statehouse

volumes:
  spool:
  postgres:
  objects:
