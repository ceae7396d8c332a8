"""EAGLE-3 heads, as SGLang and TensorRT-LLM load them and as the `speculators` package saves them."""

from typing import Literal

import torch
from msgspec.structs import replace

from model_formats.families import llama
from model_formats.families.hf_config import HfConfig, Tensors
from model_formats.families.llama_like import with_windows
from model_formats.families.rules import Rule, Stack
from model_formats.spec.draft_head import DraftHead
from model_formats.spec.stack import StackSpec

_FAMILIES = {"llama": llama.llama, "qwen3": llama.qwen3}
_LLAMA_HEADS = {"LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"}
_Q_NORM = "layers.0.self_attn.q_norm.weight"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# They serve training, or say again what `d2t` says.
IGNORED = ("t2d", "verifier_norm.*", "verifier_lm_head.*", "*rotary_emb.inv_freq")


def is_head(config: HfConfig, tensors: Tensors) -> bool:
    """Of any kind, so that one which is no EAGLE-3 head is refused as that."""
    return any(key in config.values for key in ("speculators_model_type", "eagle_config")) or any(
        name in tensors for name in ("fc.weight", "model.fc.weight")
    )


def read_eagle3(config: HfConfig, stored: Tensors, target: StackSpec) -> tuple[Stack, Tensors]:
    """Whatever does not fit joins the config's complaints."""
    tensors = {name.removeprefix("model.").replace("midlayer.", "layers.0."): each for name, each in stored.items()}
    config.only("speculators_model_type", "eagle3")
    if "layers.0.hidden_norm.weight" not in tensors:
        config.complaints.append(
            "it is no EAGLE-3 head: it has no hidden_norm (EAGLE-1, EAGLE-2 and Medusa are not read)"
        )
    nested = "transformer_layer_config" in config.values
    layers = config.section("transformer_layer_config") if nested else config
    model_type = layers.get("model_type", str, "qwen3" if nested else "llama")
    if _LLAMA_HEADS.intersection(config.get("architectures", list[str], [])) and not nested and _Q_NORM not in tensors:
        # SGLang goes by the architecture, so the type may be left as that of the head's model.
        model_type = "llama"
    if model_type not in _FAMILIES:
        config.complaints.append(
            f"its layers are of the type {model_type}, and only {' and '.join(_FAMILIES)} are read"
        )
    # "mrope" scales nothing, and a head is given one position for all three of its axes.
    rope = {key: value for key, value in layers.rope_block().values.items() if value != "mrope"}
    fixed = {"tie_word_embeddings": False, "rope_scaling": None, "rope_parameters": rope}
    layers = layers.with_values({**layers.values, **fixed})
    plain = _FAMILIES.get(model_type, llama.llama)(layers, tensors).decoder
    if model_type == "llama" and "layer_types" in layers.values:
        plain = plain.with_spec(layers=with_windows(plain.spec, layers, None, ()).layers)

    # NVIDIA's heads have their switches in `eagle_config`.
    switches = config.section("eagle_config").with_defaults(**config.values)
    states: tuple[int, ...] = ()
    if switches.flag("use_aux_hidden_state", True):
        states = _target_layers(config, target.num_layers)
    else:
        tensors.pop("fc.weight", None)
    head, final = tensors.get("lm_head.weight"), states[-1:] == (target.num_layers,)
    form = DraftHead(
        kind="eagle3",
        target_hidden_size=target.hidden_size,
        target_layers=states[:-1] if final else states,
        final_residual=final,
        own_embedding="embed_tokens.weight" in tensors,
        draft_vocab_size=head.shape[0] if head and head.ndim == 2 else None,
        input_norm=_input_norm(switches) if states else None,
        norm_before_residual=switches.flag("norm_before_residual", False),
        norm_output=switches.flag("norm_output", False) or switches.flag("return_hidden_post_norm", False),
    )
    config.complaints += _misfits(config, form, plain.spec, target, tensors)
    rules = {**plain.rules, "fc": "fc", "hidden_norm": "layers.0.hidden_norm", "input_norm": "input_norm"}
    if form.input_norm == "each":
        names = tuple(f"fc_norm.{index}" for index in range(form.residuals))
        rules["input_norm"] = Rule(names, lambda *weights: torch.cat(weights))
    rules["head.target_ids"] = Rule("d2t", lambda offsets: _target_ids(offsets).float())
    if "d2t" not in tensors:
        rules["head.target_ids"] = Rule((), lambda: torch.arange(form.draft_vocab_size or 0).float())
    vocab_size = tensors["embed_tokens.weight"].shape[0] if form.own_embedding else target.vocab_size
    spec = replace(plain.spec, architecture="Eagle3Head", vocab_size=vocab_size, tied_head=False, draft_head=form)
    return Stack(spec, rules), tensors


def _target_layers(config: HfConfig, layers: int) -> tuple[int, ...]:
    """`speculators` numbers a state by the layer that reads it, and the other trainers by the layer that made it."""
    ids: tuple[int, ...] = config.section("eagle_config").get(_LAYER_IDS, tuple[int, ...], ())
    ids = ids or config.get("aux_hidden_states_layer_ids", tuple[int, ...], ())
    # Some of NVIDIA's heads count as `speculators` does, which shows where they name a layer past the last.
    read_by = ids if layers in ids else tuple(i + 1 for i in ids)
    return config.get(_LAYER_IDS, tuple[int, ...], ()) or read_by or (2, layers // 2, layers - 3)


def _input_norm(config: HfConfig) -> Literal["joint", "each"] | None:
    return "joint" if config.flag("norm_before_fc", False) else "each" if config.flag("fc_norm", False) else None


def _target_ids(offsets: torch.Tensor) -> torch.Tensor:
    return offsets + torch.arange(len(offsets), device=offsets.device)


def _misfits(config: HfConfig, form: DraftHead, own: StackSpec, target: StackSpec, tensors: Tensors) -> list[str]:
    layers, width = form.target_layers, config.size("target_hidden_size", own.hidden_size)
    d2t, t2d = tensors.get("d2t"), tensors.get("t2d")
    ids = _target_ids(d2t.read().flatten()) if d2t else torch.arange(form.draft_vocab_size or 0)
    # A config that `speculators` has converted may give a round number for the vocabulary.
    vocab_size = t2d.shape[0] if t2d and t2d.ndim else own.vocab_size
    found = {
        f"it was made for {vocab_size} tokens, and the model has {target.vocab_size}": vocab_size != target.vocab_size,
        f"it reads states of width {width}, and the model's have {target.hidden_size}": width != target.hidden_size,
        f"it reads the states before layers {list(layers)}, which must be distinct ones of the model's "
        f"{target.num_layers}": len(set(layers) & set(range(target.num_layers))) != len(layers),
        "it reads the model's final state as it is, and is of another width": (
            own.hidden_size != target.hidden_size and not form.residuals
        ),
        "it has no embedding or no lm_head of its own, and the model's are of another width": (
            own.hidden_size != target.hidden_size and not (form.own_embedding and form.draft_vocab_size)
        ),
        f"its d2t does not name distinct tokens among the model's {target.vocab_size}": (
            len(ids[(ids >= 0) & (ids < target.vocab_size)].unique()) != len(ids)
        ),
    }
    return [complaint for complaint, applies in found.items() if applies]
