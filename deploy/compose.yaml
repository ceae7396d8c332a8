# A fleet on one machine. See "Deploy" in docs/operations.md for the two secrets that it needs.
name: enginehouse

x-environment: &environment
  ENGINEHOUSE_STORE: /store
  ENGINEHOUSE_QUEUE: postgresql://enginehouse:${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}@postgres/enginehouse
  ENGINEHOUSE_TOKENS_FILE: /run/secrets/tokens
  ENGINEHOUSE_HEALTH_LISTEN: 127.0.0.1:50060
  ENGINEHOUSE_METRICS_LISTEN: 0.0.0.0:9090
  # Without a value, a variable is passed on only if it is set.
  HF_TOKEN:
  HF_ENDPOINT:

x-service: &service
  image: enginehouse
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 45s
  environment: *environment
  secrets: [tokens]
  volumes: ["store:/store"]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc
        stub = health_pb2_grpc.HealthStub(grpc.insecure_channel("127.0.0.1:50060"))
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=5)
        raise SystemExit(answer.status != answer.SERVING)
    interval: 15s
    start_period: 30s

# Remove the two uses of this to run on the CPU.
x-gpu: &gpu
  resources:
    reservations:
      devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: enginehouse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["queue:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=enginehouse]
      interval: 5s

  builder:
    <<: *service
    # The others use this image: services that build one tag at once collide.
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [builder, --no-worker, "--listen=0.0.0.0:50061"]
    ports: ["127.0.0.1:50061:50061"]
    depends_on: {postgres: {condition: service_healthy}}

  worker:
    <<: *service
    command: [worker]
    deploy: *gpu
    # For NCCL, if a model has several GPUs.
    shm_size: 1gb
    depends_on: {builder: {condition: service_healthy}}

  runtime:
    <<: *service
    command: [runtime, "--listen=0.0.0.0:50062"]
    ports: ["127.0.0.1:50062:50062"]
    deploy: *gpu
    shm_size: 1gb
    depends_on: {builder: {condition: service_started}}

secrets:
  tokens: {file: "${TOKENS_FILE:?Set TOKENS_FILE}"}

volumes:
  queue:
  store:
