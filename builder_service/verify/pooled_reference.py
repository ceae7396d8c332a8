"""An embedder or a classifier as transformers runs it: its own tokenizer, one whole text at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from builder_service.sources.pooled.tokenizing import read_framed_modules
from builder_service.verify.reference import Original, Reference
from builder_service.verify.samples import Subject
from model_formats.families.hf_config import HfConfig
from model_formats.spec.pooler import Dense, LayerNorm, Mode, Pooler
from service_core.errors import FailedPrecondition
from service_core.processes.bounded import call_bounded
from service_core.textfiles import read_json

_RENDERING_SECONDS = 10


class Case(NamedTuple):
    prompt: str
    text: str
    second: str | None
    # The number of tokens that it is cut to.
    limit: int


def chat_ids(render: Callable[[], list[int]]) -> list[int]:
    if not (ids := call_bounded(render, list[int], _RENDERING_SECONDS)):
        raise FailedPrecondition("CHAT_REFUSED", "The model reads texts as chats, and its template cannot write one.")
    return ids


class PooledReference:
    def __init__(
        self, subject: Subject, original: Original, tokenizer: Any, *, in_float32: bool, long_rope: bool
    ) -> None:
        built = subject.spec.decoder
        assert built.pooler
        self._classifies, self._vocab_size, self._typed = (
            bool(built.pooler.labels),
            built.vocab_size,
            built.token_types > 1,
        )
        config = HfConfig(read_json(original.folder / "config.json"))
        bare = Pooler(modes=built.pooler.modes, labels=built.pooler.labels)
        self._modules = read_framed_modules(original.folder, config, bare, tokenizer)
        self._tokenizer = tokenizer
        self._reference = Reference(original, in_float32=in_float32, long_rope=long_rope, model_class=self._model_class)

    def values(self, case: Case, dtype: torch.dtype) -> Tensor:
        inputs = self._inputs(case)
        output = self._reference.run(dtype, **{name: torch.tensor([ids]) for name, ids in inputs.items()})
        if self._classifies:
            logits: Tensor = output.logits[0].float().cpu()
            return logits
        states = output.last_hidden_state[0].float().cpu()
        skipped = min(self._prompt_length(case), len(states) - 1)
        return self._layers(torch.cat([_pooled(states, skipped, mode) for mode in self._modules.pooler.modes]))

    def _model_class(self, config: Any) -> Any:
        if self._classifies:
            return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        if config.model_type in ("t5", "mt5"):
            return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]
        return transformers.MODEL_MAPPING[type(config)]

    def _inputs(self, case: Case) -> dict[str, list[int]]:
        framing, tokenizer = self._modules.framing, self._tokenizer
        if framing.as_chat and tokenizer.chat_template:
            messages = framing.messages(case.prompt, case.text, case.second)
            ids = chat_ids(lambda: tokenizer.apply_chat_template(messages, return_dict=False))
            encoded = {"input_ids": ids[: case.limit]}
        else:
            texts = [framing.cased(text) for text in (case.prompt + case.text, case.second) if text is not None]
            encoded = tokenizer(*texts, truncation="longest_first", max_length=case.limit)
        types = {"token_type_ids": encoded["token_type_ids"]} if self._typed and "token_type_ids" in encoded else {}
        return {"input_ids": [token % self._vocab_size for token in encoded["input_ids"]], **types}

    def _prompt_length(self, case: Case) -> int:
        framing = self._modules.framing
        if framing.pools_prompt or framing.as_chat or not case.prompt:
            return 0
        ids = self._tokenizer(framing.cased(case.prompt))["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _layers(self, x: Tensor) -> Tensor:
        """With the weights of the source's own files."""
        modules = self._modules
        for index, layer in enumerate(modules.pooler.layers):
            names = (f"{modules.rules.get(f'pooler.{index}')}.{suffix}" for suffix in ("weight", "bias"))
            weight, bias = (modules.tensors[name].read().float() if name in modules.tensors else None for name in names)
            if isinstance(layer, Dense) and weight is not None:
                x = functional.linear(x, weight, bias)
                x = getattr(functional, layer.activation)(x) if layer.activation else x
            elif isinstance(layer, LayerNorm):
                x = functional.layer_norm(x, x.shape, weight, bias)
            else:
                x = x / x.norm().clamp(min=1e-12)
        return x


def _pooled(states: Tensor, skipped: int, mode: Mode) -> Tensor:
    weights, kept = torch.arange(skipped + 1, len(states) + 1).float(), states[skipped:]
    results: dict[Mode, Tensor] = {
        "cls": kept[0],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": weights @ kept / weights.sum(),
        "lasttoken": kept[-1],
    }
    return results[mode]
