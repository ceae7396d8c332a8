"""Accepts a model by what its layers are and do, from its config alone.

The executor lays the tokens of many sequences in one row, and keeps nothing between steps but keys and values. That
is right if, attention aside, each token's result depends on nothing but its own id and position.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

import torch
import transformers
from torch import Tensor, nn

from model_formats.hf_modules.attention_calls import read_call
from model_formats.hf_modules.dry_run import DryRun, LastRank, Trace, alike
from model_formats.hf_modules.refusal import Unfit, unfit_on_error
from model_formats.hf_modules.skeleton import TOWERS, Halves
from model_formats.hf_modules.stored_names import StoredNames
from model_formats.spec.hf_modules import Style

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_FARTHEST = 2**18
_TOKENS = 11
LAYER = re.compile(r"(.*?\.\d+)\.(.+)")


class Survey:
    """Making it runs the model once. It and `require_packable` raise `Unfit`."""

    def __init__(self, config: Any, max_positions: int, stored: Collection[str]) -> None:
        """`stored` are the names in the checkpoint's files."""
        self._text = text = config.get_text_config()
        if others := sorted(set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES):
            raise Unfit(f"it has layers of the type {', '.join(others)}")
        self._far = min(max_positions, _FARTHEST)
        with unfit_on_error("the library cannot make it with another attention function"):
            self.dry = dry = DryRun(config, self._far)
            paths = {id(module): path for path, module in dry.modules.items()}
            self._embed = dry.model.get_input_embeddings()
            self.embedding, self.head = paths[id(self._embed)], paths.get(id(dry.model.get_output_embeddings()))
            self.vocab_size, self.hidden_size = self._embed.weight.shape
        self.tokens = count = min(_TOKENS, self._far)
        self._positions = torch.arange(count)
        self._ids = (self.vocab_size // 3 + 7 * self._positions) % self.vocab_size
        for path, module in dry.modules.items():
            if isinstance(module, nn.Conv1d | nn.RNNBase) and not TOWERS.search(path):
                raise Unfit(f"{path} is a convolution or a recurrence, whose state we do not keep")
        with unfit_on_error("it does not run with another attention function"):
            self.plain = dry.trace(lambda: dry.model(input_ids=self._ids[None], use_cache=False).logits[0])
        self._require_shape()
        self.calls = [
            read_call(path, dry.modules[path], [x.shape for x in inputs], mask, named)
            for path, inputs, mask, named in self.plain.attended
        ]
        self.body = self._find_body()
        self.plan: Mapping[str, str] = dict(dry.model.tp_plan or {})
        with unfit_on_error("the library's rules for its tensors' names do not apply"):
            self.names = StoredNames(dry.model, stored)
        self._halves = Halves(dry.model, self.body)

    def _require_shape(self) -> None:
        if not self.plain.attended:
            raise Unfit("its layers do not call the library's attention interface")
        if outside := [one.path for one in self.plain.attended if not LAYER.match(one.path)]:
            raise Unfit(f"{outside[0]} attends outside the layers")
        if any(one.inputs[0].shape[2] != self.tokens for one in self.plain.attended):
            raise Unfit("its layers attend over other rows than its tokens")
        if self.dry.linears.get(self.head or "") != (self.vocab_size, self.hidden_size):
            raise Unfit("its head is no linear map of the embedding's shape")
        if self.plain.output.shape != (self.tokens, self.vocab_size):
            raise Unfit("it does not give one logit for each token of its vocabulary")

    def _find_body(self) -> str:
        for path, module in self.dry.modules.items():
            is_model = isinstance(module, transformers.PreTrainedModel) and path in self.plain.entered
            if is_model and all(one.path.startswith(f"{path}.") for one in self.plain.attended):
                return path
        raise Unfit("no one model inside it holds all of its layers")

    def _run(self, tokens: Tensor, positions: Tensor, cache: Any = None, rank: LastRank | None = None) -> Trace:
        return self.dry.trace(lambda: self._halves.logits(self._halves.hidden(tokens, positions, cache)), rank)

    @unfit_on_error("it does not run on packed tokens")
    def require_packable(self) -> None:
        ids, positions, everything = self._ids, self._positions, slice(None)
        if self._halves.hidden(ids, positions).shape[-1] != self.hidden_size:
            raise Unfit("its hidden states and its embeddings differ in width")
        if at := _difference(self._run(ids, positions), everything, self.plain, everything):
            raise Unfit(f"{at} changes when position_ids count from 0, so it has positions of its own")
        # Some tokens again, in another order, and behind others whose positions pass every threshold.
        some = positions[1::2].flip(0)
        mixed = self._run(torch.cat([ids[:3], ids[some]]), torch.cat([self._far - 1 - positions[:3], some]))
        if at := _difference(mixed, slice(3, None), self.plain, some):
            raise Unfit(f"{at} depends on a token's place in the batch, on its neighbours or on the batch's length")
        cache = transformers.DynamicCache(config=self._text)
        if others := sorted({type(layer).__name__ for layer in cache.layers} - _CACHE_LAYERS):
            raise Unfit(f"its cache holds more than keys and values ({', '.join(others)})")
        cache.get_seq_length = lambda *_, **__: self._far - self.tokens
        cache.update = lambda keys, values, *_, **__: (keys, values)
        if at := _difference(self._run(ids, positions, cache), everything, self.plain, everything):
            raise Unfit(f"{at} takes positions from the cache's length, and not from position_ids")

    def why_no_tables(self) -> str:
        try:
            with unfit_on_error("it does not run on embeddings"):
                embeddings = self._embed(self._ids)
                self._run(embeddings + 1, self._positions)
                same = alike(self._run(embeddings, self._positions).output, self.plain.output)
        except Unfit as error:
            return str(error)
        return "" if same else "its layers read the tokens' ids as well as their embeddings"

    def style(self, path: str) -> Style | None:
        style: Any = self.plan.get(re.sub(r"\.\d+\.", ".*.", path))
        return style if style in get_args(Style) else None

    def split_calls(self, styles: Mapping[str, Style]) -> list[bool]:
        """Runs as one of several ranks, which have the maps in `styles` cut. Says which calls then get fewer heads."""
        if not styles:
            raise Unfit("transformers has no plan that splits it")
        sizes = [self.dry.linears[path][style.startswith("rowwise")] for path, style in styles.items()]
        owners = {path.rpartition(".")[0] for path, style in styles.items() if style == "colwise"}
        common = math.gcd(*sizes, *(call.num_kv_heads for call in self.calls if call.path in owners))
        if (ranks := next((count for count in range(2, common + 1) if common % count == 0), None)) is None:
            raise Unfit("no number of ranks divides its key-value heads and its matrices")
        whole = self._run(self._ids, self._positions)
        with unfit_on_error("it does not run by its own plan"):
            part = self._run(self._ids, self._positions, rank=LastRank(ranks, styles, whole))
        split = [one.inputs[0].shape[1] < call.num_heads for one, call in zip(part.attended, self.calls, strict=True)]
        for ours, theirs, cut in zip(part.attended, whole.attended, split, strict=True):
            expected = [x.chunk(ranks, 1)[-1] if cut else x for x in theirs.inputs]
            if not all(map(alike, ours.inputs, expected)):
                raise Unfit(f"by its own plan, {ours.path} does not get whole heads")
        if not alike(part.output, whole.output):
            raise Unfit("its own plan changes its results")
        return split


def _difference(ours: Trace, our_tokens: Any, theirs: Trace, their_tokens: Any) -> str | None:
    """Where two passes first give these tokens other values."""
    if [one.path for one in ours.attended] != [one.path for one in theirs.attended]:
        return "which layers attend"
    for one, other in zip(ours.attended, theirs.attended, strict=True):
        pairs = zip(one.inputs, other.inputs, strict=True)
        if not all(alike(x[:, :, our_tokens], y[:, :, their_tokens]) for x, y in pairs):
            return f"the input of {one.path}"
    return None if alike(ours.output[our_tokens], theirs.output[their_tokens]) else "its output"
