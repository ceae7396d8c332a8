# Enginehouse with both backends, on NVIDIA's TensorRT-LLM image. From the repository's root:
#   docker build -f deploy/trtllm.Dockerfile -t enginehouse-trtllm .
# To run the tests on the real library, with two GPUs:
#   docker build -f deploy/trtllm.Dockerfile --target test -t enginehouse-trtllm-test .
#   docker run --rm --gpus all --ipc host enginehouse-trtllm-test
FROM nvcr.io/nvidia/tensorrt-llm/release:1.2.1 AS base

COPY . /opt/enginehouse
# The image's torch, transformers and numpy meet our requirements, so pip leaves them as TensorRT-LLM needs them.
RUN pip install --no-cache-dir '/opt/enginehouse[pictures,speech]'

FROM base AS test
WORKDIR /opt/enginehouse
RUN pip install --no-cache-dir -e '.[test]'
CMD ["make", "test-trtllm"]

FROM base
RUN useradd --uid 10001 --home-dir /state enginehouse \
    && install -d -o enginehouse /state /store
USER 10001
WORKDIR /state
ENV ENGINEHOUSE_HOME=/state HOME=/state
# NVIDIA's entry point sets up the driver's compatibility libraries.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "enginehouse"]
CMD ["--help"]
