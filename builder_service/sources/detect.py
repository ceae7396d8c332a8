"""Choose the reader for a source."""

from pathlib import Path

from builder_service.queue.builds import RANDOM_SCHEME
from builder_service.sources import fairseq, hf, nemo, pictures, pooled, random, speech, trtllm
from builder_service.sources.base import Source
from builder_service.sources.nemo.namings import with_megatron_names
from service_core.errors import NotFound
from service_core.options.build import BuildOptions

# Each has `detect(path)` and `open_source(path, options)`. What none of them claims is taken for a Hugging Face folder.
_READERS = (trtllm, nemo, fairseq)


def open_source(location: Path | str, options: BuildOptions) -> Source:
    if isinstance(location, str) and location.startswith(RANDOM_SCHEME):
        return random.open_source(location.removeprefix(RANDOM_SCHEME), options)
    path = Path(location)
    if not path.exists():
        raise NotFound("SOURCE_NOT_FOUND", f"{path} does not exist.")
    for reader in _READERS:
        if reader.detect(path):
            source: Source = reader.open_source(path, options)
            return source
    if speech.detect(path):
        return speech.open_source(path, options)
    if pooled.detect(path, options):
        return pooled.open_source(path, options)
    generator = with_megatron_names(pictures.with_tower(hf.open_source(path, options), path, options))
    return pooled.with_task_note(generator, path, options)
