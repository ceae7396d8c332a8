"""Tiny EAGLE-3 heads and MTP layers in their published layouts, and what transformers' modules compute with them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import modeling_layers
from transformers.models.llama import modeling_llama

from tests.convert.helpers import edit_weights
from tests.support.tiny_models import FAMILIES, VOCAB_SIZE, reference_model, tiny_model

# The fewest layers with three distinct default taps: 2, 3 and 4.
TARGET = {"num_hidden_layers": 7}
_LAYERS = FAMILIES["llama"][1] | {"num_hidden_layers": 1, "head_dim": 16, "rms_norm_eps": 1e-5}
# `speculators` options. The first is also what SGLang's layout means.
VARIANTS = {
    "plain": {},
    "norm before residual": {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 5, 3]},
    "joint norm": {"norm_before_fc": True, "norm_output": True},
    "a norm each": {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 6]},
}
# As in NVIDIA's heads for gpt-oss-120b: the third version, and the second.
NVIDIA_VARIANTS = {
    "final residual": {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [3, 5, 7]},
    "final state alone": {"use_aux_hidden_state": False, "norm_output": True},
}


class Eagle3(torch.nn.Module):
    """Has the tensor names of `speculators`. `test_heads.py` holds it to logits which that package gave."""

    def __init__(self, target, draft_vocab_size=200, **options):
        super().__init__()
        self.options, self._target = options, [target]
        self.config = config = transformers.LlamaConfig(**_LAYERS, attn_implementation="eager")
        self.taps = options.get("eagle_aux_hidden_state_layer_ids", [2, 3, 4])
        hidden = config.hidden_size

        def norm(size=hidden):
            return torch.nn.RMSNorm(size, config.rms_norm_eps)

        self.has_taps = options.get("use_aux_hidden_state", True)
        self.fc = torch.nn.Linear(len(self.taps) * hidden, hidden, bias=False) if self.has_taps else None
        self.input_norm = norm(len(self.taps) * hidden) if options.get("norm_before_fc") else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(norm() if options.get("fc_norm") else torch.nn.Identity() for _ in self.taps)
        self.layers = torch.nn.ModuleList([layer := modeling_llama.LlamaDecoderLayer(config, 0)])
        layer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn, name, torch.nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False)
            )
        self.norm, self.lm_head = norm(), torch.nn.Linear(hidden, draft_vocab_size, bias=False)
        self._rotary = modeling_llama.LlamaRotaryEmbedding(config)

        generator = torch.Generator().manual_seed(1)
        for _, weight in sorted(self.named_parameters()):
            weight.data = (weight.ndim == 1) + 0.15 * torch.randn(weight.shape, generator=generator)
        self.ids = torch.randperm(VOCAB_SIZE, generator=generator)[:draft_vocab_size].sort().values
        self.register_buffer("d2t", self.ids - torch.arange(draft_vocab_size))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCAB_SIZE), self.ids))

    @torch.no_grad()
    def features(self, tokens):
        target, residual = self._target[0], []
        with target.model.norm.register_forward_pre_hook(lambda _, inputs: residual.extend(inputs)):
            *states, normed = target(tokens, output_hidden_states=True).hidden_states
        return torch.cat([(states + residual)[layer] for layer in self.taps], -1) if self.has_taps else normed

    def read(self, features):
        if not self.has_taps:
            return features
        parts = self.input_norm(features).chunk(len(self.taps), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1))

    def forward(self, states, following):
        """The states for the next draft, and logits in the target's ids."""
        layer, length = self.layers[0], states.shape[1]
        embedded, normed = self._target[0].get_input_embeddings()(following).detach(), layer.hidden_norm(states)
        attended = layer.self_attn(
            hidden_states=torch.cat([layer.input_layernorm(embedded), normed], -1),
            position_embeddings=self._rotary(states, torch.arange(length)[None]),
            attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
        )[0]
        x = attended + (normed if self.options.get("norm_before_residual") else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((*x.shape[:2], VOCAB_SIZE), -torch.inf).index_copy(2, self.ids, self.lm_head(self.norm(x)))
        return self.norm(x) if self.options.get("norm_output") else x, logits

    def save(self, /, folder, layout="speculators", **changes):
        folder.mkdir(parents=True)
        layers, tensors = _LAYERS | {"model_type": "llama"}, self.state_dict()
        config = {"draft_vocab_size": len(self.ids), **self.options}
        if layout == "speculators":
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layers}
            tensors["embed_tokens.weight"] = self._target[0].get_input_embeddings().weight.data
        elif layout == "nvidia":
            nested = {"return_hidden_post_norm" if key == "norm_output" else key: v for key, v in self.options.items()}
            config = layers | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": nested}
        else:
            config |= layers | {"architectures": ["LlamaForCausalLMEagle3"]}
            if taps := config.pop("eagle_aux_hidden_state_layer_ids", None):
                config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in taps]}
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        (folder / "config.json").write_text(json.dumps(config | changes))
        save_file(tensors, folder / "model.safetensors")
        return folder


def with_mtp_layer(family, source, folder):
    """A copy of the source with one more layer, named as its publisher names it."""
    qwen = family.startswith("qwen")
    one = {"layer_types": ["full_attention"]} if qwen else {"first_k_dense_replace": 0}
    one |= {"mlp_layer_types": ["sparse"]} if family == "glm4-moe-lite" else {}
    donor = load_file(tiny_model(family, folder / "donor", 1, num_hidden_layers=1, **one) / "model.safetensors")
    prefix, norm = "mtp.layers.0." if qwen else "model.layers.2.", donor["model.norm.weight"]
    added = {name.replace("model.layers.0.", prefix): each for name, each in donor.items() if ".layers.0." in name}
    own = [0.1 * torch.randn(64, 128, generator=torch.Generator().manual_seed(2)), norm, norm.roll(1), norm.roll(2)]
    names = [f"{prefix}{name}" for name in ("eh_proj", "shared_head.norm", "enorm", "hnorm")]
    if qwen:
        names = [f"mtp.{name}" for name in ("fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")]
    added |= {f"{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
    shutil.copytree(source, folder / "source")
    edit_weights(folder / "source", lambda tensors: tensors.update(added))
    return folder / "source"


HAS_MTP = hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer")


class Mtp:
    """transformers' `MtpModel`, which loads the layer from the source's files by its own rules."""

    def __init__(self, source):
        self._target = target = reference_model(source)
        # It finds the layer by these patterns, which name the layer numbers of the published models.
        target._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
        target.config.num_mtp_layers = 1
        target.config.mtp_layer_types, target.config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
        self._model = modeling_layers.MtpModel.from_pretrained(target, device_map={"": "cpu"})

    def features(self, tokens):
        return self._target(tokens, output_hidden_states=True).hidden_states[-1]

    def read(self, features):
        return features

    def __call__(self, states, following):
        positions = 1 + torch.arange(states.shape[1])[None]
        states = self._model.forward_layer(0, states, positions, None, input_ids=following)
        return states, self._model.shared_head(states)


@torch.no_grad()
def draft_logits(head, tokens, drafts):
    """A row for each draft, given those before it."""
    states, rows = head.read(head.features(torch.tensor([tokens[:-1]]))), []
    for count in range(len(drafts)):
        results, logits = head(states, torch.tensor([[*tokens[1:], *drafts[:count]]]))
        states = torch.cat([states, results[:, -1:]], 1)
        rows.append(logits[0, -1])
    return torch.stack(rows)
