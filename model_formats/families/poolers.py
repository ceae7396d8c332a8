"""Gives a family's stack a pooler in place of its head, as far as `config.json` says which."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from model_formats.families.hf_config import HfConfig, Mapped
from model_formats.families.rules import Rules, Stack
from model_formats.spec.pooler import Dense, HeadActivation, Mode, Pooler

# Linear maps by their names in the source, each with its activation. The last gives the logits.
Head = Sequence[tuple[str, HeadActivation | None]]
_MAX_LABELS = 2**15
LANGUAGE_HEADS = ("*lm_head.*", "embed_out.*")


def architecture(config: HfConfig) -> str:
    return next(iter(config.get("architectures", list[str], [""])), "")


def is_classifier(config: HfConfig) -> bool:
    return architecture(config).endswith("ForSequenceClassification")


def with_pooler(stack: Stack, pooler: Pooler, rules: Rules | None = None) -> Stack:
    headless = stack.with_spec(pooler=pooler, tied_head=False, head_bias=False, head_scale=1.0, logit_soft_cap=None)
    return dataclasses.replace(headless, rules={**stack.rules, **(rules or {})})


def with_mean(stack: Stack) -> Stack:
    return with_pooler(stack, Pooler(modes=("mean",)))


def with_classifier(stack: Stack, config: HfConfig, mode: Mode, head: Head, bias: bool = True) -> Stack:
    labels = _labels(config)
    sizes = [*[stack.spec.hidden_size] * (len(head) - 1), len(labels)]
    layers = (Dense(size=size, bias=bias, activation=each[1]) for size, each in zip(sizes, head, strict=True))
    rules = {f"pooler.{index}": name for index, (name, _) in enumerate(head)}
    return with_pooler(stack, Pooler(modes=(mode,), layers=tuple(layers), labels=labels), rules)


def pooled(mapped: Mapped, config: HfConfig) -> Mapped:
    """A model of a family that generates, as an embedder or, if its class is one, as a classifier."""
    _require_library_code(config)
    if mapped.decoder.spec.pooler:
        return mapped
    if mapped.decoder.spec.cross_attention:
        if config.values.get("model_type") not in ("t5", "mt5") or is_classifier(config):
            config.complaints.append("of the encoder-decoder models, only T5 embeds, and none classifies")
        stack = with_mean(mapped.encoder or mapped.decoder)
        return Mapped(decoder=stack, ignored=(*mapped.ignored, "decoder.*", *LANGUAGE_HEADS))
    if is_classifier(config):
        stack = with_classifier(mapped.decoder, config, "lasttoken", [("score", None)], bias=False)
    else:
        # As sentence-transformers chooses for a folder that has none of its files.
        mode: Mode = "lasttoken" if architecture(config).endswith("ForCausalLM") else "mean"
        stack = with_pooler(mapped.decoder, Pooler(modes=(mode,)))
    return Mapped(decoder=stack, ignored=(*mapped.ignored, *LANGUAGE_HEADS))


def _require_library_code(config: HfConfig) -> None:
    """Embedders often keep their family's type and weights, and attend both ways in code of their own.

    Verification would not notice, since it too runs the family's code.
    """
    loader = "AutoModelForSequenceClassification" if is_classifier(config) else "AutoModel"
    if own := config.section("auto_map").values.get(loader):
        config.complaints.append(
            f"config.json's auto_map gives {loader} code of its own ({own!s:.80}), which is not run; if that computes "
            "what transformers' class does, remove the entry"
        )
    if config.values.get("use_bidirectional_attention") is True:
        config.only("use_bidirectional_attention", False)


def _labels(config: HfConfig) -> tuple[str, ...]:
    names: dict[int, str] = config.get("id2label", Annotated[dict[int, str], Meta(max_length=_MAX_LABELS)], {})
    count = len(names) or config.get("num_labels", Annotated[int, Meta(ge=1, le=_MAX_LABELS)], 2)
    return tuple(names.get(index, f"LABEL_{index}") for index in range(count))
