"""Builds and artifacts as protobuf messages."""

import msgspec

from builder_service.queue.builds import Build
from enginehouse.v1 import artifact_pb2, builder_pb2
from service_core.rpc.messages import to_message
from service_core.store.manifest import Artifact

_fields = msgspec.structs.asdict


def artifact_message(artifact: Artifact) -> artifact_pb2.Artifact:
    source = _fields(artifact.manifest.source) | _fields(artifact.origin)
    values = _fields(artifact) | _fields(artifact.manifest) | {"tasks": artifact.tasks}
    return to_message(values, artifact_pb2.Artifact, source=source, implementation=artifact.implementation)


def build_message(build: Build) -> builder_pb2.Build:
    values = _fields(build) | _fields(build.submission)
    if build.result:
        values |= _fields(build.result) | {"artifact": artifact_message(build.result.artifact)}
    return to_message(
        values, builder_pb2.Build, create_time=build.created / 1000, end_time=build.ended and build.ended / 1000
    )
