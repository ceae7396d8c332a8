"""Rotary keys as version 4 of the library wrote them. Some classes of version 5 take their own defaults instead."""

from collections.abc import Mapping
from typing import Any

from model_formats.hf_modules.refusal import Unfit

_UNSCALED = ("default", "mrope")


def with_rope_parameters(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same config in a form that the library reads whole."""
    if values.get("rope_parameters"):
        return values
    if base := _nested_base(values):
        return {**values, "rope_theta": base}
    scaling = values.get("rope_scaling") or {}
    if values.get("model_type") == "olmo3" and values.get("rope_theta") and isinstance(scaling, Mapping):
        # The library would give the base only to the layers without a window.
        plain = {"rope_type": "default", "rope_theta": values["rope_theta"]}
        scaled = {**plain, "rope_type": _kind(scaling), **scaling}
        rest = {key: value for key, value in values.items() if key not in ("rope_theta", "rope_scaling")}
        return {**rest, "rope_parameters": {"sliding_attention": plain, "full_attention": scaled}}
    return values


def require_rope_read(given: Mapping[str, Any], read: Any) -> None:
    """`read` is what the library made of the text model's config. Verification would share its mistake."""
    parameters = getattr(read, "rope_parameters", None) or {}
    # There may be one block for each type of layer.
    blocks = [one for one in parameters.values() if isinstance(one, Mapping)] or [parameters]
    if (base := _nested_base(given)) and base != parameters.get("rope_theta", base):
        # Version 5 saves its own default beside the publisher's value, and either may be the one that was trained with.
        raise Unfit(f"its rope_parameters contradict rope_theta={base!r:.80} in attn_config; make them agree")
    if not parameters or given.get("rope_parameters"):
        return
    scaling = given.get("rope_scaling") or {}
    for key in ("rope_theta", "swa_rope_theta"):
        base = scaling.get(key) or given.get(key)
        if base and base not in [one.get("rope_theta") for one in blocks]:
            raise Unfit(f"the library passes over its {key}={base!r:.80}; state it in rope_parameters")
    is_scaled = {_kind(one) not in _UNSCALED for one in blocks}
    if "rope_scaling" in given and (_kind(scaling) not in _UNSCALED) not in is_scaled:
        raise Unfit(f"the library passes over its rope_scaling={scaling or None!r:.80}; state it in rope_parameters")


def _nested_base(values: Mapping[str, Any]) -> Any:
    """DBRX's, where the library does not look."""
    attention = values.get("attn_config")
    return attention.get("rope_theta") if isinstance(attention, Mapping) else None


def _kind(block: Mapping[str, Any]) -> Any:
    return block.get("rope_type") or block.get("type") or "default"
