"""Which files a build needs of each location, by the field that names it."""

from builder_service import sources
from service_core.locations import Wanted

WANTED: dict[str, Wanted] = {
    "source": sources.wanted_files,
    "tokenizer": sources.wanted_tokenizer_files,
    "merge_lora": sources.wanted_merge_files,
    "drafter": sources.wanted_files,
}
