"""Choose the reader for a source."""

from pathlib import Path

from builder_service.sources import fairseq, hf, random
from builder_service.sources.base import Source
from service_core.build_options import BuildOptions
from service_core.errors import NotFound

# Each has `detect(path)` and `open_source(path, options)`. What none of them claims is taken for a Hugging Face folder.
_READERS = (fairseq,)


def open_source(location: Path | str, options: BuildOptions) -> Source:
    if isinstance(location, str) and location.startswith(random.PREFIX):
        return random.open_source(location.removeprefix(random.PREFIX), options)
    path = Path(location)
    if not path.exists():
        raise NotFound("SOURCE_NOT_FOUND", f"{path} does not exist.")
    reader = next((reader for reader in _READERS if reader.detect(path)), hf)
    source: Source = reader.open_source(path, options)
    return source
