"""Keeps a bulk job's output to one version of each model and adapter."""

from collections.abc import Mapping
from typing import Any

import grpc

from enginehouse.cli.output import short
from enginehouse.client import Client
from enginehouse.errors import Error, invalid
from enginehouse.v1.generation_pb2 import Request


class Versions:
    def __init__(self) -> None:
        # By model and adapter; the model's own artifact has the adapter "".
        self._digests: dict[tuple[str, str], str] = {}
        # By model: the update of its weights, which changes no digest. "" for the artifact's own.
        self._updates: dict[str, str] = {}

    def add(self, request: Request, summary: Mapping[str, Any]) -> None:
        """Refuse a result that other weights gave than the earlier ones."""
        for adapter, field in (("", "artifact"), (request.lora, "lora"), (request.prompt_table, "prompt_table")):
            self._compare(request.model, adapter, summary.get(field, ""))
        if summary.get("artifact"):
            self._compare_update(request.model, summary.get("weights_version", ""))

    def check_served(self, client: Client) -> None:
        for model, adapter in self._digests:
            if "@" in adapter:  # it names its version
                continue
            try:
                if adapter:
                    self._compare(model, adapter, client.get_adapter(model, adapter).digest)
                elif (served := client.get_model(model)).artifact:
                    self._compare(model, adapter, served.artifact.rpartition("@")[2])
                    self._compare_update(model, served.weights_version)
            except Error as error:
                if error.code is not grpc.StatusCode.NOT_FOUND:  # what is gone answers no more lines
                    raise

    def _compare(self, model: str, adapter: str, digest: str) -> None:
        # No digest is named by an unused adapter, or by a request that ended before admission.
        if digest and (earlier := self._digests.setdefault((model, adapter), digest)) != digest:
            what = f"the adapter {adapter!r} of {model!r}" if adapter else f"the model {model!r}"
            remedy = f"Put {earlier} again" if adapter else "Serve that artifact again (`enginehouse rollback`)"
            raise invalid(
                "OUTPUT_MISMATCH",
                f"The output has results from {short(earlier)}, and {what} is now "
                f"{short(digest)}. {remedy} to resume, or choose another --output.",
            )

    def _compare_update(self, model: str, version: str) -> None:
        if (earlier := self._updates.setdefault(model, version)) != version:
            was, now = (f"the update {each!r}" if each else "the artifact's weights" for each in (earlier, version))
            remedy = "Send that update again" if earlier else "Load the model again"
            raise invalid(
                "OUTPUT_MISMATCH",
                f"The output has results from {was}, and the model {model!r} now has {now}. "
                f"{remedy} to resume, or choose another --output.",
            )
