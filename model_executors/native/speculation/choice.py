"""Which drafter a load gets: the artifact's, prompt lookup, or none."""

import math
from pathlib import Path

from model_executors.native.cache.sizing import DraftNeeds, Sizes, page_size_of
from model_executors.native.model import Transformer, load_transformer
from model_executors.native.model.draft_head import DraftHead
from model_executors.native.speculation.drafter import Drafter
from model_executors.native.speculation.model_drafter import ModelDrafter
from model_executors.native.speculation.prompt_lookup import PromptLookup
from model_formats.checkpoint.spec_file import read_spec, read_stack_spec
from model_formats.spec.draft_head import DRAFTER_FOLDER
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from service_core.options.build import Limits
from service_core.options.load import LoadOptions, given_options

_DRAFT_TOKENS = 4
# What a draft's small kernels take, however few its weights.
_LAUNCH_COST = 0.02


class DrafterChoice:
    """In two steps, since the weights must be on the device before the cache is sized. Only the leader drafts."""

    def __init__(self, artifact: Path, target: Transformer, limits: Limits, options: LoadOptions) -> None:
        self._target, self._options = target, options
        self._network: Transformer | None = None
        folder, lookup = artifact / DRAFTER_FOLDER, options.prompt_lookup_tokens
        tokens = lookup or (options.max_draft_tokens or _DRAFT_TOKENS if folder.is_dir() else 0)
        self.needs = DraftNeeds(0 if options.speculation == "off" else tokens)
        if lookup or not self.needs.tokens or not target.group.leads:
            return
        spec = read_stack_spec(folder)
        self._positions = limits.max_seq_len + tokens
        if spec.draft_head:
            self._network = DraftHead(folder, target, self._positions)
        else:
            self._positions = min(self._positions, spec.max_positions)
            self._network = load_transformer(folder, target.device, max_positions=self._positions)
        whole = read_spec(artifact / "checkpoint").decoder
        self.needs = DraftNeeds(
            tokens,
            self._network.cache_layout(page_size_of(limits)),
            (spec.draft_head.input_size * 2 if spec.draft_head else 0) + spec.hidden_size,
            _LAUNCH_COST + _weights_read(spec) * target.group.size / _weights_read(whole),
        )

    def open(self, sizes: Sizes, *, graphs: bool) -> Drafter | None:
        if self._network is not None:
            reuse = self._options.prefix_reuse is not False
            return ModelDrafter(self._network, self._target, sizes, self._positions, graphs=graphs, reuse=reuse)
        return PromptLookup(self.needs.tokens) if self.needs.tokens and self._target.group.leads else None


def unapplied_speculation(options: LoadOptions, drafter: Drafter | None) -> dict[str, str]:
    if options.speculation == "off":
        why = dict.fromkeys(("prompt_lookup_tokens", "max_draft_tokens"), "speculation is off")
    elif drafter is None:
        why = dict.fromkeys(("speculation", "max_draft_tokens"), "the artifact was built without a drafter")
    else:
        why = {"max_draft_tokens": "prompt_lookup_tokens sets the length"} if options.prompt_lookup_tokens else {}
    return {name: why[name] for name in given_options(options) if name in why}


def _weights_read(spec: StackSpec) -> int:
    layers = (info for name, info in stack_tensors(spec).items() if name.startswith("layers."))
    rows = (spec.draft_head and spec.draft_head.draft_vocab_size) or spec.vocab_size
    return sum(math.prod(info.shape) for info in layers) + rows * spec.hidden_size
