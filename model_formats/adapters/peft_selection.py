"""Holds a PEFT file's tensors against the modules and ranks that its config selects.

PEFT builds the adapter from the config and then fills it from the file, so a tensor that the config does not select
has no effect there. A field that the config leaves out restricts nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec

from model_formats.adapters.files import PEFT_CONFIG
from model_formats.adapters.fit import some
from model_formats.adapters.peft_patterns import matching, path_pattern
from service_core.errors import InvalidArgument, refuse_all

TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
_HEADS = ("lm_head", "embed_out")
# The vocabulary tables, by the end of their names in transformers. `shared` only lends its weight to the others.
TABLES = frozenset(
    ("embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings", "embeddings", "shared", *_HEADS)
)
# Nemotron-H's `embeddings` is a table, and BERT's holds several modules.
_HOLDER = re.compile(r"\bembeddings\.(?!weight$|base_layer\.|original_module\.|modules_to_save\.|token_adapter\.)")
# Modules that a model is sure to have if an adapted path begins like this. The first match counts.
_SURE_MODULES = {
    r"(model|backbone)\.layers\.\d+\.mixer\.": "embeddings lm_head norm norm_f",
    r"model\.layers\.": "embed_tokens lm_head norm input_layernorm post_attention_layernorm",
    r"model\.(en|de)coder\.layers\.": "embed_tokens embed_positions lm_head self_attn_layer_norm final_layer_norm",
    r"(en|de)coder\.block\.": "shared embed_tokens lm_head layer_norm final_layer_norm",
    r"transformer\.h\.\d+\.(self_attention\.|mlp\.dense_)": "word_embeddings lm_head ln_f",
    r"transformer\.h\.": "wte lm_head ln_f ln_1",
    r"gpt_neox\.": "embed_in final_layer_norm input_layernorm post_attention_layernorm",
}
# Earlier releases took a path's last number for its layer, which in T5 is the sublayer.
_FIRST_NUMBER_SINCE = (0, 20)
_DEFAULT_RANK = 8


class Selection(msgspec.Struct, frozen=True):
    """The fields of the config that say which tensors the adapter has."""

    r: int | None = None
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(ge=0)]] | None = None
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | msgspec.UnsetType | None = msgspec.UNSET
    trainable_token_indices: Any = None
    bias: str | None = None
    ensure_weight_tying: bool | None = None
    peft_version: str | None = None

    @property
    def saved(self) -> list[str]:
        return self.modules_to_save or []

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version or "")[:3]))

    def rank(self, path: str) -> int:
        """As PEFT finds it when it loads the adapter."""
        stated = (rank for key, rank in (self.rank_pattern or {}).items() if path_pattern(key).match(path))
        return next(stated, self.r) or _DEFAULT_RANK

    def saves(self, tensor: str) -> bool:
        """Older releases let an entry match the end of a word too, as `norm` does in `input_layernorm`."""
        return any(f"{entry}." in tensor for entry in self.saved)


def read_selection(config: Mapping[str, Any]) -> Selection:
    try:
        selection = msgspec.convert(config, Selection)
    except msgspec.ValidationError as error:
        raise InvalidArgument("INVALID_ADAPTER", f"{PEFT_CONFIG}: {str(error).replace('$.', '')}") from None
    # verl saves `target_modules` as a list, so a regular expression comes in characters. T5's `q` and `v` are names.
    text = "".join(selection.target_modules or ())
    if text and len(text) == len(selection.target_modules or ()) and not text.isalnum():
        return msgspec.structs.replace(selection, target_modules=text)
    return selection


def check_selection(
    selection: Selection, ranks: Mapping[str, int], whole: Collection[str], base_tensors: Iterable[str]
) -> None:
    """`ranks` is by adapted module, `whole` names the file's other tensors, and `base_tensors` the model's if known."""
    # PEFT adapts the tables that it ties without listing them.
    ranks = {path: rank for path, rank in ranks.items() if not (selection.ensure_weight_tying and is_table(path))}
    subject = f"The adapter's tensors contradict its {PEFT_CONFIG}"
    with matching():
        unselected, misranked = list(_unselected(selection, ranks, whole)), list(_misranked(selection, ranks))
    missing = list(_missing(selection, whole, [*base_tensors, *(f"{name}." for name in sure_modules(ranks))]))
    refuse_all("UNUSED_TENSOR" if unselected else "INVALID_ADAPTER", subject, [*unselected, *misranked, *missing])


def is_table(name: str) -> bool:
    return not TABLES.isdisjoint(_HOLDER.sub("", name).split("."))


def is_head(name: str) -> bool:
    return any(part in _HEADS for part in name.split("."))


def sure_modules(paths: Collection[str]) -> list[str]:
    found = (names for start, names in _SURE_MODULES.items() if any(re.match(start, path) for path in paths))
    return next(found, "").split()


def _unselected(selection: Selection, paths: Iterable[str], whole: Iterable[str]) -> Iterator[str]:
    by_field: dict[str, list[str]] = {}
    for path in sorted(paths):
        if field := _field_against(selection, path):
            by_field.setdefault(field, []).append(path)
    for field, left_out in by_field.items():
        yield f"{field}={getattr(selection, field)!r:.80} rules out the LoRA tensors of {some(left_out)}"
    if selection.modules_to_save is not msgspec.UNSET and (
        unasked := sorted(name for name in whole if not _is_expected(selection, name))
    ):
        yield f"neither modules_to_save nor bias calls for {some(unasked)}"


def _is_expected(selection: Selection, tensor: str) -> bool:
    """PEFT saves the vocabulary tables unasked, when they are adapted or have grown."""
    trained_bias = tensor.endswith(".bias") and selection.bias != "none"
    return trained_bias or is_table(tensor) or tensor.endswith(TRAINED_TOKENS) or selection.saves(tensor)


def _field_against(selection: Selection, path: str) -> str | None:
    targets = selection.target_modules
    if selection.exclude_modules and _matches(selection.exclude_modules, path):
        return "exclude_modules"
    if any(_lies_in(entry, f"{path}.") for entry in selection.saved):
        return "modules_to_save"
    if isinstance(targets, str) and targets.lower() == "all-linear":
        if is_table(path):
            return "target_modules"
    elif targets is not None:
        if not _matches(targets, path):
            return "target_modules"
        # A regular expression or a whole path overrides the choice of layers.
        if isinstance(targets, str) or path in targets:
            return None
    return None if _in_chosen_layer(selection, path) else "layers_to_transform"


def _matches(choice: str | list[str], path: str) -> bool:
    if isinstance(choice, str):
        return re.fullmatch(choice, path) is not None
    return any(f".{path}".endswith(f".{name}") for name in choice)


def _lies_in(entry: str, tensor: str) -> bool:
    return f".{entry}." in f".{tensor}"


def _in_chosen_layer(selection: Selection, path: str) -> bool:
    chosen, lists = selection.layers_to_transform, selection.layers_pattern or r"[^.]*"
    if chosen is None or chosen == []:
        return True
    for name in [lists] if isinstance(lists, str) else lists:
        if numbers := [int(found["layer"]) for found in re.finditer(rf"(?:^|\.){name}\.(?P<layer>\d+)(?=\.)", path)]:
            layers = {numbers[0]} if selection.release >= _FIRST_NUMBER_SINCE else {numbers[0], numbers[-1]}
            return not layers.isdisjoint([chosen] if isinstance(chosen, int) else chosen)
    return False


def _misranked(selection: Selection, ranks: Mapping[str, int]) -> Iterator[str]:
    by_claim: dict[str, list[str]] = {}
    for path, rank in sorted(ranks.items()):
        # Any matching key may be the one that counted in training, since saving sorts them.
        stated = [value for key, value in (selection.rank_pattern or {}).items() if path_pattern(key).match(path)]
        if rank not in (stated or [selection.r or rank]):
            claim = f"rank_pattern gives {stated[0]}" if stated else f"r is {selection.r}"
            by_claim.setdefault(f"{claim}, but the rank is {rank}", []).append(path)
    yield from (f"{claim} in {some(paths)}" for claim, paths in by_claim.items())


def _missing(selection: Selection, whole: Collection[str], known: Collection[str]) -> Iterator[str]:
    """PEFT keeps, and passes over, an entry of `modules_to_save` that names nothing in the model."""
    for entry in selection.saved:
        if any(_lies_in(entry, name) for name in known) and not any(_lies_in(entry, name) for name in whole):
            yield f"modules_to_save names {entry}, whose tensors are missing from the file"
    if selection.trainable_token_indices and not any(name.endswith(TRAINED_TOKENS) for name in whole):
        yield "trainable_token_indices is set, but the trained tokens are missing from the file"
