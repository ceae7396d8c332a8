"""Upstream's converter. Its "checkpoint" keeps the Hugging Face weights and config for the oracle."""

import json
from pathlib import Path

import transformers
from safetensors.torch import save_file

from tensorrt_llm._double.surface import SYMBOLS, generate, made


class _Converter:
    @staticmethod
    def from_hugging_face(hf_model_or_dir, dtype, mapping, quant_config, trust_remote_code=True):
        assert not trust_remote_code, "this would run the repository's code"
        assert "llava" not in hf_model_or_dir.lower(), "the loader took this for another kind of model"
        config = json.loads(Path(hf_model_or_dir, "config.json").read_text())
        assert "auto_map" not in config, "a model class may run the code that this names, whatever it is told"
        architecture = config["architectures"][0]
        if architecture not in SYMBOLS["tensorrt_llm.models.MODEL_MAP"]["value"]:
            raise NotImplementedError(f"The given huggingface model architecture {architecture} is not supported")
        model = transformers.AutoModelForCausalLM.from_pretrained(hf_model_or_dir)
        return made("PretrainedModel", model=model, dtype=dtype.replace("auto", "float32"), mapping=mapping)


class _Model:
    def __init__(self, model, dtype, mapping):
        self._model, self._dtype, self._mapping = model, dtype, mapping

    def save_checkpoint(self, output_dir, save_config):
        weights = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        save_file(weights, Path(output_dir, f"rank{self._mapping.rank}.safetensors"))
        original = json.loads(self._model.config.to_json_string())
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
        config = {key: original[key] for key in sizes} | {
            "architecture": original["architectures"][0],
            "dtype": self._dtype,
            "mapping": {key: getattr(self._mapping, key) for key in ("world_size", "tp_size", "pp_size")},
            "double_transformers_config": original,
        }
        if save_config:
            Path(output_dir, "config.json").write_text(json.dumps(config))


Mapping = generate("tensorrt_llm.mapping.Mapping")
generate("tensorrt_llm.models.modeling_utils.QuantConfig")
generate("tensorrt_llm.models.modeling_utils.PretrainedModel", _Model)
AutoModelForCausalLM = generate("tensorrt_llm.models.automodel.AutoModelForCausalLM", _Converter)
