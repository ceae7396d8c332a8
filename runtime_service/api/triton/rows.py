"""A call's input tensors, read a prompt at a time."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime_service.api.transcripts import MAX_PROMPTS, check_prompt_count
from runtime_service.api.triton.tensors import Array, bad_tensor
from runtime_service.requests.costs import CHARACTERS_PER_ENTRY, MAX_CALL_WEIGHT, call_too_heavy

ANY = (-1,)
_KINDS = {"BYTES": ("O", "text"), "BOOL": ("biu", "booleans")}
_READ_BY_EACH = {
    *("stop_words", "bad_words", "stop_words_list", "bad_words_list"),
    *("embedding_bias_words", "embedding_bias_weights", "decoder_text_input"),
}


class Spec(NamedTuple):
    """A tensor as the model's metadata lists it. A caller may send numbers of any width."""

    datatype: str
    # Without the batch's axis.
    dims: tuple[int, ...] = (1,)
    # The generation option that it sets as it is, if any.
    option: str = ""


class Row:
    def __init__(self, arrays: Mapping[str, Array], specs: Mapping[str, Spec], index: int, count: int) -> None:
        self.arrays = arrays
        self.index = index
        self.count = count
        self._specs = specs

    def own(self, name: str) -> Array:
        """This prompt's values. A tensor without a row for each prompt holds values that they all share."""
        array = self.arrays[name]
        own: Array = array[self.index] if array.ndim > 1 and len(array) == self.count else array
        if own.size > MAX_PROMPTS:
            raise bad_tensor(name, f"has {own.size} values for one prompt; the most is {MAX_PROMPTS}")
        return own.ravel()

    def all(self, name: str) -> list[Any]:
        return [self._typed(name, value) for value in self.own(name).tolist()] if name in self.arrays else []

    def one(self, name: str, default: Any = None) -> Any:
        array = self.arrays.get(name)
        if array is None:
            return default
        if array.size not in (1, self.count):
            raise bad_tensor(name, f"has {array.size} values; give one, or one for each of the {self.count} prompts")
        return self._typed(name, array.item(self.index if array.size > 1 else 0))

    def options(self) -> dict[str, Any]:
        """Those that tensors set directly, and sampling."""
        options = self._sampling()
        for name, spec in self._specs.items():
            if spec.option and name in self.arrays:
                # Empty strings pad the lists of a batch to one length.
                value = list(filter(None, self.all(name))) if spec.dims == ANY else self.one(name)
                if options.setdefault(spec.option, value) != value:
                    raise bad_tensor(name, f"disagrees with another tensor that sets {spec.option}")
        return options

    def _sampling(self) -> dict[str, Any]:
        """As in TensorRT-LLM, 0 means unset, and without `top_k` or `top_p` decoding is greedy."""
        top_k, top_p, temperature = self.one("top_k", 0), self.one("top_p", 0.0), self.one("temperature", 1.0)
        if not top_k and not top_p:
            top_k = 1
        return {"top_k": top_k, "top_p": top_p or 1.0, "temperature": temperature}

    def _typed(self, name: str, value: Any) -> Any:
        datatype = self._specs[name].datatype
        if "INT" in datatype and isinstance(value, float) and not value.is_integer():
            raise bad_tensor(name, f"takes whole numbers, not {value}")
        return bool(value) if datatype == "BOOL" else int(value) if "INT" in datatype else value


def split_rows(arrays: Mapping[str, Array], specs: Mapping[str, Spec], prompts: str) -> list[Row]:
    for name, array in arrays.items():
        if name not in specs:
            nearest = difflib.get_close_matches(name, specs, n=1, cutoff=0.8)
            hint = f"; the nearest that is, is `{nearest[0]}`" if nearest else ""
            raise bad_tensor(name, f"is not supported beside `{prompts}`{hint}")
        kinds, description = _KINDS.get(specs[name].datatype, ("iuf", "numbers"))
        if array.dtype.kind not in kinds:
            raise bad_tensor(name, f"takes {description}")
    count = arrays[prompts].size
    check_prompt_count(prompts, count)
    rows = [Row(arrays, specs, index, count) for index in range(count)]
    if count > 1 and reading_weight(rows) > MAX_CALL_WEIGHT:
        raise call_too_heavy()
    return rows


def reading_weight(rows: list[Row]) -> int:
    """That of the lists and texts that every prompt reads anew, even if they were sent once."""
    first, weight = rows[0], 0
    for name in first.arrays.keys() & _READ_BY_EACH:
        values = first.own(name) if name != "decoder_text_input" else [first.one(name)]
        weight += len(values) + sum(len(value) for value in values if isinstance(value, str)) // CHARACTERS_PER_ENTRY
    return weight * len(rows)
