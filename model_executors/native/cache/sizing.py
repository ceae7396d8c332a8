"""Fits the KV cache and the batch into the model's memory budget, and lowers the model's limits to match."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from model_executors.native.cache import budget
from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.cache.layout import CacheLayout
from model_executors.native.model import Transformer
from model_executors.protocol import Footprint
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.hardware.memory import host_memory
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

_PAGE_SIZE = 16
_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
_CPU_ROWS = 256
# A CPU cannot keep a larger cache busy.
_CPU_CACHE_TOKENS = 16384
_CPU_STATE_ROWS = 16
_TABLE_ENTRY_BYTES = 4
# Where memory is short, `auto` gives a drafter this much of the cache: a full batch takes no drafts.
_DRAFTER_SHARE = 1 / 64


class DraftNeeds(NamedTuple):
    # The most in one round.
    tokens: int = 0
    # Of a drafter's own cache, and how many values it holds for each of a step's tokens.
    layout: CacheLayout | None = None
    width: int = 0
    # As `Drafter.cost`.
    cost: float = 0.0


NO_DRAFTS = DraftNeeds()


@dataclass(frozen=True)
class Sizes:
    limits: Limits
    layout: CacheLayout
    # Each has room for a page's tokens in every layer, with or without a window.
    pages: int
    # The most that a step can hold. The scheduler plans with `limits.max_num_tokens`.
    step_tokens: int
    # Whether other processes on the device made the cache smaller.
    crowded: bool
    footprint: Footprint
    # Load options that the memory could not meet, and why.
    unapplied: dict[str, str]
    drafts: DraftNeeds = NO_DRAFTS
    draft_pages: int = 0
    # Of the host tier. A drafter has as many there.
    host_pages: int = 0

    @property
    def decodes(self) -> int:
        """The most tokens of a step that attend one by one."""
        return min(self.limits.max_batch_size * (1 + 2 * self.drafts.tokens), self.step_tokens)

    @property
    def host_tier_bytes(self) -> int:
        """This rank's part of the host tier, with its drafter's."""
        layouts = filter(None, (self.layout, self.drafts.layout))
        return self.host_pages * sum(layout.page_blocks * layout.block_bytes for layout in layouts)


def page_size_of(limits: Limits) -> int:
    return limits.tokens_per_block or _PAGE_SIZE


def choose_sizes(
    model: Transformer, limits: Limits, options: LoadOptions, ranks: int, drafts: DraftNeeds, tower_bytes: int
) -> Sizes:
    """Call this once the weights and the LoRA slots are on the device, which `ranks` of the model share."""
    layout = model.cache_layout(page_size_of(limits))
    step_tokens = options.max_num_tokens or limits.max_num_tokens or _STEP_TOKENS[model.device.type]
    rows = min(_rows(model, limits, options), step_tokens)
    # A chunk runs on to the end of a picture whose tokens see each other.
    scheduled, step_tokens = step_tokens, step_tokens + (model.tower.most_rows if model.tower else 0)

    source_tokens = limits.max_input_len if layout.source_blocks else 0
    layouts = filter(None, (layout, drafts.layout))
    tables = rows * sum(sum(each.table_columns(limits.max_seq_len, source_tokens)) for each in layouts)
    working = budget.working_bytes(model, min(rows * (1 + drafts.tokens), step_tokens), max(step_tokens, source_tokens))
    working += tables * _TABLE_ENTRY_BYTES + step_tokens * drafts.width * model.dtype.itemsize
    working += tower_bytes
    memory = budget.measure(model, working, ranks)
    room = budget.cache_bytes(memory, options)
    page_bytes = layout.page_blocks * layout.block_bytes
    useful = _useful_pages(model, layout, limits, options, rows)
    draft_pages = draft_bytes = 0
    if drafts.layout:
        draft_page_bytes = drafts.layout.page_blocks * drafts.layout.block_bytes
        equal = draft_page_bytes / (draft_page_bytes + page_bytes)
        share = equal if options.speculation == "always" else min(equal, _DRAFTER_SHARE)
        draft_pages = max(1, min(useful, int(max(share * room, room - useful * page_bytes)) // draft_page_bytes))
        draft_bytes = draft_pages * draft_page_bytes
    pages = model.group.least(min(useful, (room - draft_bytes) // page_bytes))
    alone = model.group.least(min(useful, (budget.cache_bytes(memory.alone, options) - draft_bytes) // page_bytes))
    if pages * layout.page_blocks < layout.page_blocks + layout.source_blocks + layout.state_blocks:
        tower = (
            f" The vision tower takes {tower_bytes / budget.GIB:.2f} GiB for its largest picture: build with a lower "
            "max_input_len, or with text_only."
        )
        raise ResourceExhausted(
            "OUT_OF_MEMORY",
            f"No room is left for the KV cache on {model.device} ({max(room, 0) / budget.GIB:.2f} GiB after the "
            "weights and a step's working memory). Raise memory_fraction or kv_cache_tokens, lower max_num_tokens or "
            f"max_batch_size, or unload a model.{tower if tower_bytes else ''}",
        )

    unapplied = {}
    # Beside a fraction it is one of two upper bounds.
    if options.kv_cache_tokens and pages < useful and not (options.memory_fraction or options.kv_cache_fraction):
        unapplied["kv_cache_tokens"] = f"the memory of {model.device} holds only {pages * layout.page_size} tokens"
    held = memory.needed + pages * page_bytes + draft_bytes + budget.PROCESS_BYTES * (model.device.type == "cuda")
    footprint = Footprint(capacity=memory.total, awake=ranks * held, host=memory.needed - working)
    host_pages = _host_pages(model, layout, drafts.layout, options, unapplied)
    lowered = replace(
        _lengths_that_fit(limits, layout, pages),
        max_batch_size=rows,
        max_beam_width=min(limits.max_beam_width, rows),
        max_num_tokens=scheduled,
        tokens_per_block=layout.page_size,
    )
    return Sizes(
        lowered, layout, pages, step_tokens, pages < alone, footprint, unapplied, drafts, draft_pages, host_pages
    )


def _host_pages(
    model: Transformer, layout: CacheLayout, drafts: CacheLayout | None, options: LoadOptions, unapplied: dict[str, str]
) -> int:
    """`kv_host_bytes` is for all ranks and the drafter together."""
    if not (wanted := options.kv_host_bytes):
        return 0
    if options.prefix_reuse is False:
        unapplied["kv_host_bytes"] = "prefixes are not reused"
        return 0
    # No rank leaves this call, to take its share, before all have looked.
    if wanted > (available := model.group.least(host_memory().available)):
        raise ResourceExhausted(
            "OUT_OF_MEMORY",
            f"kv_host_bytes is {wanted / budget.GIB:.2f} GiB, but the host has {available / budget.GIB:.2f} GiB free.",
        )
    page_bytes = model.group.size * layout.page_blocks * layout.block_bytes
    pages = model.group.least(wanted // (page_bytes + (drafts.page_blocks * drafts.block_bytes if drafts else 0)))
    if pages * layout.page_blocks < layout.page_blocks + layout.source_blocks + layout.state_blocks:
        unapplied["kv_host_bytes"] = "it is too small for the shortest prefix"
        return 0
    return pages


def _rows(model: Transformer, limits: Limits, options: LoadOptions) -> int:
    if (options.max_batch_size or 0) > limits.max_batch_size:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"max_batch_size is above the artifact's {limits.max_batch_size}. Build with a higher one.",
        )
    default = limits.max_batch_size if model.device.type == "cuda" else min(limits.max_batch_size, _CPU_ROWS)
    return options.max_batch_size or max(default, limits.max_beam_width)


def _useful_pages(model: Transformer, layout: CacheLayout, limits: Limits, options: LoadOptions, rows: int) -> int:
    # A running sequence has a state, and may have left two snapshots.
    state_pages = -(-3 * layout.state_blocks // layout.page_blocks)
    if options.kv_cache_tokens:
        return layout.pages_for(options.kv_cache_tokens) + state_pages
    source_pages = -(-layout.pages_for(limits.max_input_len) * layout.source_blocks // layout.page_blocks)
    sequence_pages = layout.pages_for(limits.max_seq_len) + source_pages + 1
    modest = model.device.type == "cpu" and not (options.memory_fraction or options.kv_cache_fraction)
    pages = max((limits.max_beam_width if modest else rows) * sequence_pages, layout.pages_for(_CPU_CACHE_TOKENS))
    return pages + (max(limits.max_beam_width, _CPU_STATE_ROWS) if modest else rows) * state_pages


def _lengths_that_fit(limits: Limits, layout: CacheLayout, pages: int) -> Limits:
    """The longest sequence beside the shortest source, and the reverse."""
    blocks = pages * layout.page_blocks
    held = CacheMap(layout, 0, reuse=False).sequence_blocks
    max_seq_len = bisect_right(range(1, limits.max_seq_len + 1), blocks - layout.source_blocks, key=held)
    max_input_len = max_seq_len - 1
    if layout.source_blocks:
        max_input_len = (blocks - layout.page_blocks) // layout.source_blocks * layout.page_size
    return replace(
        limits,
        max_seq_len=max_seq_len,
        max_input_len=min(limits.max_input_len, max_input_len),
        max_output_len=min(limits.max_output_len, max_seq_len - 1),
    )
