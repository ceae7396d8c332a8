"""A swap between artifacts of one shape: the running worker takes the new weights, and keeps its cache and graphs."""

import re

from model_executors.commands import CheckLoad, CommitWeights, StageArtifact
from runtime_service.models.instance import ModelInstance
from runtime_service.updates.staging import dropping_staged, stage

_WEIGHTS = re.compile(r"checkpoint/((en|de)coder/)?rank\d+\.safetensors")
_READ_BY_WORKER = ("checkpoint/", "drafter/", "tokenizer/tokenizer.json", "tokenizer/pictures.json")


def can_reuse_worker(old: ModelInstance, new: ModelInstance) -> bool:
    if not (old.backend == new.backend == "native" and old.running and not old.asleep):
        return False
    # The worker would go on using DoRA adapters that it derived from the old weights. And it could not run the load
    # check, which needs a model without `attention_window`.
    if old.worker.has_bound_loras or new.options.attention_window or new.spec.decoder.pooler or new.spec.mel_bins:
        return False
    return _shape(old) == _shape(new)


async def put_weights(old: ModelInstance, new: ModelInstance) -> None:
    """`old` has no requests. After an error, its worker must be ended."""
    worker = old.worker

    async def read() -> None:
        await stage(worker, StageArtifact(str(new.folder)))

    async with dropping_staged(worker):
        await new.files.read(read)
    await worker.perform(CommitWeights())
    worker.weights_version = ""
    checked = await worker.perform(CheckLoad(str(new.folder), new.artifact.verification.sample))
    worker.load_check = checked.load_check


def _shape(instance: ModelInstance) -> object:
    """All that a worker is started with, but for the values of the weights."""
    manifest = instance.artifact.manifest
    read = (file for file in manifest.files if file.path.startswith(_READ_BY_WORKER))
    files = {file.path: file.size if _WEIGHTS.fullmatch(file.path) else file.digest for file in read}
    return instance.options, manifest.limits, files
