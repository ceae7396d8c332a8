"""Whether an artifact can serve a stored adapter. Only the file's header is needed."""

from collections.abc import Iterator, Sequence

from model_formats.adapters.modules import POOLER, expert_axis, lora_targets, resolve_targets
from model_formats.adapters.stored import Header
from model_formats.spec.stack import ModelSpec, StackSpec
from service_core.errors import FailedPrecondition, refuse_all
from service_core.options.build import Limits

_FLOAT16_MAX = 65504.0
_EXAMPLES = 4


def check_fit(header: Header, spec: ModelSpec, limits: Limits) -> None:
    if header.label.kind == "lora":
        subject, complaints = "The LoRA adapter", list(_lora_misfits(header, spec, limits))
    else:
        subject, complaints = "The prompt table", list(_table_misfits(header, spec, limits))
    if spec.decoder.dtype == "float16" and header.label.peak > _FLOAT16_MAX:
        complaints.append(f"a value of {header.label.peak:.3g} overflows float16; build with dtype=bfloat16")
    refuse_all("ADAPTER_DOES_NOT_FIT", f"{subject} does not fit this model", complaints)


def require_lora(limits: Limits) -> None:
    if not limits.max_lora_rank:
        raise FailedPrecondition(
            "LORA_NOT_ENABLED", "This model was built without LoRA. Build it with max_lora_rank set."
        )


def require_tables(limits: Limits) -> None:
    if not limits.max_virtual_tokens:
        raise FailedPrecondition(
            "PROMPT_TABLES_NOT_ENABLED",
            "This model was built without prompt tables. Build it with max_virtual_tokens set.",
        )


def some(items: Sequence[str]) -> str:
    """The first few of what may be one item for every layer."""
    rest = f" and {len(items) - _EXAMPLES} more" if len(items) > _EXAMPLES else ""
    return ", ".join(items[:_EXAMPLES]) + rest


def _lora_misfits(header: Header, spec: ModelSpec, limits: Limits) -> Iterator[str]:
    require_lora(limits)
    modules, available = header.modules(), lora_targets(spec)
    if not modules:
        yield "it changes none of the layers; build with merge_lora"
        return
    absent, misshapen, targets = [], list(_misshapen_pooler_maps(header, spec.decoder)), set()
    for key, parts in sorted(modules.items()):
        found = *parts["up"].shape[1:], parts["down"].shape[-1]
        if key not in available:
            absent.append(str(key))
            continue
        targets.add(key.module)
        if found != (expected := (*expert_axis(spec, key), available[key].outputs, available[key].inputs)):
            misshapen.append(f"{key} has shape {list(found)} where the model's is {list(expected)}")
    if any(key.module == "attn_kv_b" and len(parts) > 2 for key, parts in modules.items()):
        yield "DoRA on kv_b_proj cannot be served; build with merge_lora"
    if absent:
        yield f"the model has no {some(absent)}; was the adapter trained on another base model?"
    if misshapen:
        yield f"{some(misshapen)}; was the adapter trained on another base model?"
    rank = max(parts["down"].shape[0] for parts in modules.values())
    if rank > limits.max_lora_rank:
        yield f"its rank is {rank}, above max_lora_rank={limits.max_lora_rank}; build with a higher limit"
    enabled = resolve_targets(spec, limits.lora_targets)
    if disabled := sorted(targets.difference(enabled)):
        yield (
            f"it targets {', '.join(disabled)}, but only {', '.join(enabled)} are enabled; "
            'build with more lora_targets, or with lora_targets=["all"]'
        )


def _misshapen_pooler_maps(header: Header, stack: StackSpec) -> Iterator[str]:
    own, in_layers = dict(stack.pooler.tensors(stack.hidden_size)) if stack.pooler else {}, header.modules()
    for key, parts in header.all_modules().items():
        if key not in in_layers:
            down, weight = parts["down"].shape, own.get(f"pooler.{key.layer}.weight")
            found = down if key.module == POOLER else (*parts["up"].shape[1:], down[-1])
            if found != (expected := weight.shape if weight else ()):
                yield f"{key} has shape {list(found)} where the model's is {list(expected)}"


def _table_misfits(header: Header, spec: ModelSpec, limits: Limits) -> Iterator[str]:
    require_tables(limits)
    count, width = header.spans["rows"].shape
    hidden = (spec.encoder or spec.decoder).hidden_size
    if width != hidden:
        yield f"its width is {width}, and the model's hidden size is {hidden}"
    if count > limits.max_virtual_tokens:
        yield (f"it has {count} rows, above max_virtual_tokens={limits.max_virtual_tokens}; build with a higher limit")
