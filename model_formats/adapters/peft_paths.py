"""Which of our modules a path in a transformers model stands for. Families share names, so one table serves all."""

import re
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from model_formats.adapters.fit import some
from model_formats.adapters.lora import LoraModule, qkv_rows
from model_formats.adapters.modules import FUSED, ModuleKey, Target, expert_axis, lora_targets, stacks
from model_formats.adapters.peft import PeftLora
from model_formats.adapters.peft_experts import by_expert, check_count, is_one_expert, locate
from model_formats.families.recurrent import INPUT_MODULES
from model_formats.families.rules import query_or_gate
from model_formats.spec.attention import Attention, AttentionBlock
from model_formats.spec.recurrent import Recurrent
from model_formats.spec.stack import ModelSpec, Stack
from service_core.errors import InvalidArgument

_LAYER = re.compile(
    r"(?P<owners>((model|backbone|transformer|gpt_neox|language_model|text_model|encoder|decoder"
    r"|bert|roberta|distilbert|mpnet)\.)*)"
    r"(layers|layer|block|h)\.(?P<layer>\d{1,9})\.(layer\.\d\.)?((?P<block>.+)\.)?(?P<leaf>\w+)"
)
_BLOCKS = {
    "attn": "self_attn attn attention self_attention SelfAttention self_attention.attention mixer "
    "attention.self attention.output attention.attn",
    "cross_attn": "encoder_attn EncDecAttention encoder_decoder_attention.attention",
    "mlp": "mlp DenseReluDense mlp.DenseReluDense mlp.shared_expert mlp.shared_experts "
    "shared_mlp mixer mixer.shared_experts",
}
_ATTENTION_LEAVES = {
    "q": "q_proj q query",
    "k": "k_proj k key",
    "v": "v_proj v value",
    "qkv": "qkv_proj c_attn query_key_value",
    "dense": "o_proj out_proj c_proj dense o output",
}
_MLP_LEAVES = {
    "h_to_4h": "gate_proj c_fc dense_h_to_4h fc_in fc1 wi wi_0",
    "gate": "up_proj wi_1",
    "gate_up": "gate_up_proj input_linear",
    "4h_to_h": "down_proj c_proj dense_4h_to_h fc_out fc2 wo output_linear",
}
_MODULES = {
    (block_name, leaf_name): f"{block}_{leaf}"
    for block, block_names in _BLOCKS.items()
    for block_name in block_names.split()
    for leaf, leaf_names in (_MLP_LEAVES if block == "mlp" else _ATTENTION_LEAVES).items()
    for leaf_name in leaf_names.split()
} | {(None, "fc1"): "mlp_h_to_4h", (None, "fc2"): "mlp_4h_to_h"}
_MODULES |= {("self_attn", f"{name}_proj"): f"attn_{name}" for name in ("q_a", "q_b", "kv_b")}
_MODULES |= {("self_attn", "kv_a_proj_with_mqa"): "attn_kv_a", ("mlp", "shared_expert_gate"): "mlp_router"}
_MODULES |= {("mixer", "fc1_latent_proj"): "moe_latent_in", ("mixer", "fc2_latent_proj"): "moe_latent_out"}
_MODULES |= {("attention", f"{letter}_lin"): f"attn_{letter}" for letter in "qkv"}
_MODULES |= {("attention", "out_lin"): "attn_dense", ("ffn", "lin1"): "mlp_h_to_4h", ("ffn", "lin2"): "mlp_4h_to_h"}
_MODULES |= {("intermediate", "dense"): "mlp_h_to_4h", ("output", "dense"): "mlp_4h_to_h"}
_ROUTED = {"gate_proj": "moe_h_to_4h", "up_proj": "moe_gate", "down_proj": "moe_4h_to_h"}
_ROUTED_WITHOUT_GATE = {"up_proj": "moe_h_to_4h", "down_proj": "moe_4h_to_h"}
# A recurrent mixer's input modules keep their own names until `place` splits them.
_MODULES |= {
    (block, leaf): "recurrent_dense" if leaf == "out_proj" else leaf
    for block in ("mamba", "mixer", "linear_attn")
    for leaf in (*INPUT_MODULES, "out_proj")
}


def unknown_paths(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not (_locate(path) or is_one_expert(path))]


def place(adapter: PeftLora, spec: ModelSpec) -> dict[ModuleKey, LoraModule]:
    """Rename known paths, split fused modules, and stack experts."""
    placed = place_experts(adapter, spec)
    for path, module in adapter.linears.items():
        if is_one_expert(path):
            continue
        key = _locate(path)
        assert key is not None
        if not spec.decoder.causal:
            # An encoder that is the whole model has the decoder's place.
            if "decoder." in path:
                raise _misfit(f"The model has no {path}")
            key = key._replace(stack="decoder")
        # Without a gate, `up_proj` is the matrix that goes through the activation.
        if key.module == "mlp_gate" and key not in lora_targets(spec):
            key = key._replace(module="mlp_h_to_4h")
        parts = {key: module}
        if names := _fused_names(key, spec):
            rows = _fused_rows(path, module, key, names, spec)
            parts = {key._replace(module=name): module.rows(index) for name, index in zip(names, rows, strict=True)}
        if twice := sorted(map(str, parts.keys() & placed.keys())):
            raise InvalidArgument("INVALID_ADAPTER", f"{path} changes {some(twice)} a second time.")
        placed |= parts
    return placed


def place_experts(adapter: PeftLora, spec: ModelSpec) -> dict[ModuleKey, LoraModule]:
    targets, placed = lora_targets(spec), {}
    firsts = [key for key in targets if key.module == _ROUTED["gate_proj"]]
    counts = {key.layer: expert_axis(spec, key)[0] for key in firsts}
    check_count(adapter, counts)
    width = targets[firsts[0]].inputs if firsts else spec.decoder.hidden_size
    for where, experts in by_expert(adapter, width, spec.decoder.architecture == "GptOssForCausalLM").items():
        gated = ModuleKey("decoder", where.layer, _ROUTED["up_proj"]) in targets
        module = (_ROUTED if gated else _ROUTED_WITHOUT_GATE).get(where.matrix)
        if module is None or max(experts) >= counts.get(where.layer, 0):
            raise _misfit(f"The model has no {where.matrix} of expert {max(experts)} in layer {where.layer}")
        key = ModuleKey("decoder", where.layer, module)
        placed[key] = _stacked(key, targets[key], experts, counts[where.layer])
    return placed


def _stacked(key: ModuleKey, target: Target, experts: Mapping[int, LoraModule], count: int) -> LoraModule:
    """Zeros fill in for experts that have a lower rank, or no adapter."""
    _, outputs, inputs = target
    if shapes := {(len(module.b), module.a.shape[1]) for module in experts.values()} - {(outputs, inputs)}:
        raise _misfit(f"{key} has shape {list(min(shapes))} where the model's is {[outputs, inputs]}")
    rank = max(len(module.a) for module in experts.values())
    down, up = torch.zeros(rank, count, inputs), torch.zeros(rank, count, outputs)
    for expert, module in experts.items():
        down[: len(module.a), expert], up[: len(module.a), expert] = module.a, module.b.T
    return LoraModule(down, up.transpose(0, 2))


def _misfit(problem: str) -> InvalidArgument:
    return InvalidArgument("ADAPTER_DOES_NOT_FIT", f"{problem}; was the adapter trained on another base model?")


def _locate(path: str) -> ModuleKey | None:
    if (where := locate(path)) and where.matrix == "router":
        return ModuleKey("decoder", where.layer, "moe_router")
    match = _LAYER.fullmatch(path)
    if not match or not (module := _MODULES.get((match["block"], match["leaf"]))):
        return None
    stack: Stack = "encoder" if "encoder." in match["owners"] else "decoder"
    return ModuleKey(stack, int(match["layer"]), module)


def _fused_names(key: ModuleKey, spec: ModelSpec) -> tuple[str, ...]:
    if key.module in INPUT_MODULES:
        return tuple(f"recurrent_{part[0]}" for part in INPUT_MODULES[key.module].parts)
    if key.module == "attn_q" and key._replace(module="attn_gate") in lora_targets(spec):
        return "attn_q", "attn_gate"
    return FUSED.get(key.module, ())


def _fused_rows(
    path: str, module: LoraModule, key: ModuleKey, names: tuple[str, ...], spec: ModelSpec
) -> Sequence[Tensor | slice]:
    parts = [lora_targets(spec).get(key._replace(module=name)) for name in names]
    expected = sum(part.outputs for part in parts if part)
    if not all(parts) or len(module.b) != expected:
        raise _misfit(
            f"{path} has shape {[len(module.b), module.a.shape[1]]}, and the model's {', '.join(names)} have "
            f"{expected} outputs in all"
        )
    if names == FUSED["mlp_gate_up"]:
        return slice(expected // 2), slice(expected // 2, None)
    stack = stacks(spec)[key.stack]
    mixer, rows = stack.layers[key.layer].mixer, torch.arange(expected)
    if isinstance(mixer, Recurrent):
        fused = INPUT_MODULES[key.module]
        return [fused.rows(mixer, part)(rows) for part in fused.parts]
    if isinstance(mixer, Attention) and key.module == "attn_q":
        return [query_or_gate(mixer, index)(rows) for index in range(2)]
    # These keep each key-value head beside its queries. GPT-2 has StarCoder's name for another order.
    grouped = path.endswith("query_key_value") or stack.architecture == "GPTBigCodeForCausalLM"
    attention = stack.layers[key.layer].cross_attention if key.module == "cross_attn_qkv" else mixer
    assert isinstance(attention, AttentionBlock)
    return qkv_rows(attention, attention.num_kv_heads if grouped else 1)
