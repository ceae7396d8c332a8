"""NeMo's sampling arguments as requests, and results in the shapes that its exporter returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from enginehouse.client import Client
from enginehouse.encoding import check_ordered
from enginehouse.errors import invalid
from enginehouse.nemo.repository import MODEL
from enginehouse.results import Result

T = TypeVar("T")
Request = dict[str, Any]
Words = Sequence[str] | Sequence[Sequence[str]]

# TensorRT-LLM's names. Any other keyword is taken as one of `Client.generate`.
_RENAMED = {
    "beam_search_diversity_rate": "beam_diversity_rate",
    "end_id": "end_ids",
    "min_length": "min_tokens",
    "num_beams": "beam_width",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "top_p_reset_ids": "top_p_reset_id",
}


def sampling(top_k: int, top_p: float, temperature: float, others: Mapping[str, Any]) -> Request:
    """As in TensorRT-LLM, 0 leaves `top_k` or `top_p` unset, and with neither the choice is greedy."""
    options = {"beam_width": 1} | {_RENAMED.get(name, name): value for name, value in others.items()}
    if others.get("end_id") == -1:
        options |= {"end_ids": None, "ignore_eos": True}
    if isinstance(stopping := options.get("early_stopping"), int):
        options["early_stopping"] = {0: "heuristic", 1: "first"}.get(stopping, "never")
    if options["beam_width"] > 1:
        options.setdefault("n", options["beam_width"])
    if top_k == 1 or not (top_k or top_p):
        return {"temperature": 0, **options}
    return {"top_k": top_k, "top_p": top_p or 1.0, "temperature": temperature, **options}


def per_prompt(name: str, values: Sequence[T] | None, count: int) -> Sequence[T | None]:
    """One value stands for every prompt."""
    if values is None or not len(values):
        return [None] * count
    given: Any = [values] if isinstance(values, str) else values
    check_ordered(name, given)
    listed = list(given)
    if len(listed) not in (1, count):
        raise invalid(
            "INVALID_OPTION", f"`{name}` has {len(listed)} entries; give one, or one for each of {count} prompts."
        )
    return listed * (count // len(listed))


def words_per_prompt(name: str, words: Words | None, count: int) -> list[list[str]]:
    """A flat list holds for every prompt."""
    flat = words is not None and not isinstance(words, Mapping) and all(isinstance(word, str) for word in words)
    nested: Any = [words] if flat else words
    groups = ([own] if isinstance(own, str) else own for own in per_prompt(name, nested, count))
    return [[word for word in (() if own is None else own) if word] for own in groups]


def texts_so_far(client: Client, requests: Sequence[Request]) -> Iterator[list[list[str]]]:
    with client.session() as session:
        texts = {session.submit(MODEL, **request): [""] * request.get("n", 1) for request in requests}
        unfinished = len(texts)
        for delta in session if texts else ():
            if delta.summary and delta.summary.error:
                raise delta.summary.error
            texts[delta.request_id][delta.index] += delta.text
            unfinished -= delta.summary is not None
            if delta.text or not unfinished:
                yield [list(sequences) for sequences in texts.values()]
            if not unfinished:
                return


def texts(results: Sequence[Result]) -> list[list[str]]:
    return [[sequence.text for sequence in result.sequences] for result in results]


def log_probs(results: Sequence[Result]) -> NDArray[np.float32]:
    """[prompts, beams, steps]"""
    return padded([padded([[token.logprob for token in s.logprobs] for s in r.sequences]) for r in results])


def generation_logits(results: Sequence[Result]) -> NDArray[np.float32]:
    """[prompts, beams, steps, vocabulary]"""
    return padded([padded([sequence.generation_logits for sequence in result.sequences]) for result in results])


def padded(items: Sequence[Any]) -> NDArray[np.float32]:
    """Stack arrays of different sizes, filling with zeros. None is an empty one."""
    arrays = {index: np.asarray(item) for index, item in enumerate(items) if item is not None and np.size(item)}
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays.values()), strict=True)] or [0]
    stacked = np.zeros((len(items), *shape), np.float32)
    for index, array in arrays.items():
        stacked[index][tuple(slice(size) for size in array.shape)] = array
    return stacked
