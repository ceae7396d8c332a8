"""Which files a build needs of each location, by the field that names it."""

from builder_service import sources
from model_formats.adapters.files import wanted_adapter_files
from service_core.locations import Wanted

WANTED: dict[str, Wanted] = {
    "source": sources.wanted_files,
    "tokenizer": sources.wanted_tokenizer_files,
    "merge_lora": wanted_adapter_files,
}
