# One image for the builder, its workers and the runtime, with the native backend. From the repository's root:
#   docker build -f deploy/Dockerfile -t enginehouse .
FROM python:3.12-slim-bookworm

# Triton compiles a small launcher with the C compiler when it first runs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/enginehouse
RUN pip install --no-cache-dir -c /opt/enginehouse/constraints.txt '/opt/enginehouse[pictures,speech,tracing]' \
    && useradd --uid 10001 --home-dir /state enginehouse \
    && install -d -o enginehouse /state /store

USER 10001
WORKDIR /state
ENV ENGINEHOUSE_HOME=/state HOME=/state
# GKE mounts the driver here and sets no path for it, so that torch would find no GPU.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENTRYPOINT ["enginehouse"]
CMD ["--help"]
