"""New weights for a served model."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from enginehouse.calls.adapters import AdapterCalls
from enginehouse.calls.artifacts import ArtifactCalls
from enginehouse.calls.builds import BuildCalls
from enginehouse.calls.models import ModelCalls
from enginehouse.errors import Error, invalid
from enginehouse.state_dicts import write_state_dict
from enginehouse.values import Artifact


class RefitCalls(BuildCalls, ArtifactCalls, ModelCalls, AdapterCalls):
    async def refit(
        self, /, name: str, state_dict: Mapping[str, Any], *, adapters: str | None = None, **options: Any
    ) -> Artifact:
        """Build what `name` serves again with other weights, under Hugging Face or Megatron names, and swap it in.

        `adapters` is as for `load`. Other options replace those of the earlier build, such as `verify=False`.
        """
        old = await self._refittable((await self.get_model(name)).artifact, options)
        # The swap would refuse this too, but only after the build had moved the tag.
        if adapters is None and await self.list_adapters(name):
            message = f'Model {name!r} has adapters that were trained on its weights. Pass adapters="keep" or "drop".'
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "ADAPTERS_UNDECIDED", message)
        with tempfile.TemporaryDirectory(prefix="enginehouse-refit-") as scratch:
            await self.pull(old.reference, scratch, paths=["source", "tokenizer"])
            folder = Path(scratch, "source")
            shutil.copytree(Path(scratch, "tokenizer"), folder, dirs_exist_ok=True)
            await self._transport.offload(write_state_dict, state_dict, folder)
            kept = {key: value for key, value in old.options.items() if key != "tokenizer"}
            tag = f"{old.name}:{_own_tag(old)}"
            artifact = await (await self.build(folder, tag, **(kept | options))).wait()
        # A build leaves out a tower whose tensors it lacks, and an update's tensors are only the text half.
        if _has_tower(old) and not (_has_tower(artifact) or options.get("text_only")):
            if _own_tag(old) in old.tags:
                await self.tag(old.reference, tag, expected_digest=artifact.digest)
            message = f"Model {name!r} would take no pictures. Give its tower's tensors too, or pass text_only=True."
            raise invalid("NOT_REFITTABLE", message)
        await self.load(name, artifact, adapters=adapters)
        return artifact

    async def _refittable(self, reference: str, options: Mapping[str, Any]) -> Artifact:
        artifact = await self.get_artifact(reference)
        if not any(file.path.startswith("source/") for file in artifact.files):
            message = f"Only Hugging Face and NeMo models can be refitted, and this one is {artifact.source.format}."
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "NOT_REFITTABLE", message)
        if artifact.options.get("merge_lora"):
            raise invalid("NOT_REFITTABLE", "This model was built with merge_lora. Merge the adapter, and build again.")
        if artifact.options.get("drafter", "mtp") != "mtp" and "drafter" not in options:
            message = "An artifact keeps only a digest of its drafter's source. Pass drafter= again, or drafter=None."
            raise invalid("NOT_REFITTABLE", message)
        return artifact


def _has_tower(artifact: Artifact) -> bool:
    return any(file.path.startswith("checkpoint/tower/") for file in artifact.files)


def _own_tag(served: Artifact) -> str:
    """Taking a tag from another artifact would leave it to the garbage collector. Only `refit` is ours to move."""
    if "latest" in served.tags:
        return "latest"
    return served.tags[0] if len(served.tags) == 1 else "refit"
