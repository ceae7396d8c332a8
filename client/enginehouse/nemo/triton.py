"""The functions by which PyTriton serves NeMo's exporter. Each row of a batch has its own options."""

import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginehouse.errors import invalid
from enginehouse.nemo import generation
from enginehouse.nemo.generation import Request
from enginehouse.nemo.repository import MODEL
from enginehouse.nemo.serving import Serving

Tensors = Mapping[str, NDArray[Any]]

_INPUTS: dict[str, Any] = {
    "prompts": bytes,
    "max_output_len": np.int64,
    "top_k": np.int64,
    "top_p": np.float32,
    "temperature": np.float32,
    "random_seed": np.int64,
    "stop_words_list": bytes,
    "bad_words_list": bytes,
    "no_repeat_ngram_size": np.float32,
    "task_id": bytes,
    "lora_uids": bytes,
    "output_context_logits": np.bool_,
    "output_generation_logits": np.bool_,
}
_REQUIRED = ("prompts", "output_context_logits", "output_generation_logits")
_OUTPUTS: dict[str, Any] = {"outputs": bytes, "generation_logits": np.float32, "context_logits": np.float32}


@dataclass(frozen=True)
class Tensor:
    """PyTriton's class of this name, where that is not installed."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    optional: bool = False


class TritonServing(Serving):
    @property
    def get_triton_input(self) -> tuple[Any, ...]:
        return tuple(_tensor(name, dtype, name not in _REQUIRED) for name, dtype in _INPUTS.items())

    @property
    def get_triton_output(self) -> tuple[Any, ...]:
        return tuple(_tensor(name, dtype, False) for name, dtype in _OUTPUTS.items())

    def triton_infer_fn(self, requests: Sequence[Tensors] | None = None, /, **inputs: NDArray[Any]) -> Any:
        """The outputs for one batch of `inputs`, or a list of them for PyTriton's list of requests."""
        batches = [self._rows(tensors) for tensors in requests or [inputs]]
        results = iter(self._served().generate_many(MODEL, [row for rows in batches for row in rows]))
        responses = []
        for rows in batches:
            own = [next(results) for _ in rows]
            outputs = {"outputs": _encoded(generation.texts(own))}
            if any(row["generation_logits"] for row in rows):
                outputs["generation_logits"] = generation.generation_logits(own)
            if any(row["context_logits"] for row in rows):
                outputs["context_logits"] = generation.padded([result.context_logits for result in own])[:, None]
            responses.append(outputs)
        return responses if requests else responses[0]

    def triton_infer_fn_streaming(
        self, requests: Sequence[Tensors] | None = None, /, **inputs: NDArray[Any]
    ) -> Iterator[Any]:
        """As `triton_infer_fn`, yielding the texts so far."""
        batches = [self._rows(tensors) for tensors in requests or [inputs]]
        rows = [row for batch in batches for row in batch]
        if any(row["context_logits"] or row["generation_logits"] for row in rows):
            raise invalid("INVALID_OPTION", "Streaming returns text only; set the `output_` tensors to false.")
        for texts in map(iter, generation.texts_so_far(self._served(), rows)):
            responses = [{"outputs": _encoded([next(texts) for _ in batch])} for batch in batches]
            yield responses if requests else responses[0]

    def _rows(self, tensors: Tensors) -> list[Request]:
        if "prompts" not in tensors or not _INPUTS.keys() >= set(tensors):
            given, known = ", ".join(tensors) or "none", ", ".join(_INPUTS)
            raise invalid("INVALID_OPTION", f"The tensors are {known}, and `prompts` is needed; got {given}.")
        prompts = _values(tensors["prompts"])
        columns = {
            name: generation.per_prompt(name, [_values(row) for row in np.atleast_1d(tensor)], len(prompts))
            for name, tensor in tensors.items()
            if name != "prompts"
        }
        rows = [{name: column[index] for name, column in columns.items()} for index in range(len(prompts))]
        return [self._row(prompt, row) for prompt, row in zip(prompts, rows, strict=True)]

    def _row(self, prompt: str, values: Mapping[str, Any]) -> Request:
        first = {name: own[0] for name, own in values.items() if own}
        shared = generation.sampling(first.get("top_k", 1), first.get("top_p", 0.0), first.get("temperature", 1.0), {})
        shared |= {
            "max_tokens": first.get("max_output_len", 64),
            "seed": first.get("random_seed"),
            "no_repeat_ngram_size": first.get("no_repeat_ngram_size"),
            "context_logits": bool(first.get("output_context_logits")),
            "generation_logits": bool(first.get("output_generation_logits")),
        }
        lists = (values.get(name) for name in ("stop_words_list", "bad_words_list", "task_id", "lora_uids"))
        return self._requests([prompt], shared, *lists)[0]


def _tensor(name: str, dtype: Any, optional: bool) -> Any:
    kind = importlib.import_module("pytriton.model_config").Tensor if importlib.util.find_spec("pytriton") else Tensor
    return kind(name=name, shape=(-1,), dtype=dtype, optional=optional)


def _values(tensor: Any) -> list[Any]:
    return [value.decode() if isinstance(value, bytes) else value for value in np.ravel(tensor).tolist()]


def _encoded(texts: Sequence[Sequence[str]]) -> NDArray[Any]:
    return np.array([[text.encode() for text in beams] for beams in texts], dtype=np.bytes_)
