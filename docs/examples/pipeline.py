"""A pipeline step that builds a model with the generated stubs alone, and survives dropped connections.

python pipeline.py HOST:PORT SOURCE NAME REQUEST_ID
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import grpc

from enginehouse.v1 import builder_pb2, builder_pb2_grpc


def patiently(attempt: Callable[[], Any], seconds: float = 300) -> Any:
    give_up = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE or time.monotonic() > give_up:
                raise
            print("reconnecting", file=sys.stderr)
            time.sleep(0.5)


def build(builder: builder_pb2_grpc.BuilderServiceStub, source: str, name: str, request_id: str) -> builder_pb2.Build:
    # However often this is sent, and by however many runs of the pipeline, the id makes it one build.
    request = builder_pb2.SubmitBuildRequest(source=source, name=name, request_id=request_id)
    build_id = patiently(lambda: builder.SubmitBuild(request)).build.id
    watch = builder_pb2.WatchBuildRequest(id=build_id)

    def follow() -> builder_pb2.Build:
        for update in builder.WatchBuild(watch):
            if update.HasField("event"):
                watch.offset = update.event.offset + 1  # where the next attempt resumes
                print(update.event.offset, update.event.stage, update.event.message, file=sys.stderr, flush=True)
        return update.build

    return patiently(follow, seconds=24 * 3600)


if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    with grpc.insecure_channel(address) as channel:
        ended = build(builder_pb2_grpc.BuilderServiceStub(channel), *arguments)
    if ended.state != builder_pb2.BUILD_STATE_SUCCEEDED:
        sys.exit(f"{builder_pb2.BuildState.Name(ended.state)}: {ended.error.message}")
    print(f"{ended.artifact.name}@{ended.artifact.digest}")
