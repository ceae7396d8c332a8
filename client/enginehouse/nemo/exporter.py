"""`nemo.export.TensorRTLLM`, with the same names and defaults. docs/migration.md lists the differences."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from enginehouse.endpoint import FilePath
from enginehouse.errors import Error
from enginehouse.nemo import live
from enginehouse.nemo.options import Default, build_options, under_current_names
from enginehouse.nemo.repository import MODEL
from enginehouse.nemo.triton import TritonServing
from enginehouse.state_dicts import write_state_dict

MODEL_TYPES = ("gpt", "gptnext", "llama", "falcon", "starcoder", "mixtral", "gemma")
_STACK_FILES = ("config.json", "spec.json", "rank*.safetensors")
# What `convert_to_safe_tensors` writes. Any of these that stayed from an earlier model would be read with the new one.
_CONVERTED = (
    *(stack + name for stack in ("", "encoder/", "decoder/") for name in _STACK_FILES),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_TENSORRT_LLM_CLASSES = {
    "BloomForCausalLM": ("BloomForCausalLM",),
    "FalconForCausalLM": ("FalconForCausalLM",),
    "GPTForCausalLM": ("GPT2LMHeadModel", "GPTBigCodeForCausalLM", "NemotronForCausalLM", "Starcoder2ForCausalLM"),
    "GPTJForCausalLM": ("GPTJForCausalLM",),
    "GPTNeoXForCausalLM": ("GPTNeoXForCausalLM",),
    "GemmaForCausalLM": ("GemmaForCausalLM", "Gemma2ForCausalLM"),
    "LLaMAForCausalLM": ("LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"),
    "OPTForCausalLM": ("OPTForCausalLM",),
    "Phi3ForCausalLM": ("Phi3ForCausalLM",),
    "QWenForCausalLM": ("Qwen2ForCausalLM", "Qwen3ForCausalLM"),
}


class TensorRTLLM(TritonServing):
    """Exports a checkpoint to `model_dir` and generates from it, through services of its own."""

    @property
    def get_supported_models_list(self) -> list[str]:
        return list(MODEL_TYPES)

    @property
    def get_supported_hf_model_mapping(self) -> dict[str, str]:
        """The name of TensorRT-LLM's class for each Hugging Face decoder."""
        return {source: target for target, sources in _TENSORRT_LLM_CLASSES.items() for source in sources}

    def export(
        self,
        nemo_checkpoint_path: FilePath,
        model_type: str | None = None,
        delete_existing_files: bool = True,
        tensor_parallelism_size: int = 1,
        pipeline_parallelism_size: int = 1,
        gpus_per_node: int | None = None,
        max_input_len: int = Default(256),
        max_output_len: int | None = None,
        max_batch_size: int = 8,
        max_prompt_embedding_table_size: int | None = None,
        use_parallel_embedding: bool = False,
        use_embedding_sharing: bool = False,
        paged_kv_cache: bool = True,
        remove_input_padding: bool = True,
        paged_context_fmha: bool = False,
        dtype: str | None = None,
        load_model: bool = True,
        use_lora_plugin: str | None = None,
        lora_target_modules: Sequence[str] | None = None,
        max_lora_rank: int = 64,
        max_num_tokens: int | None = None,
        opt_num_tokens: int | None = None,
        max_seq_len: int | None = Default(512),
        multiple_profiles: bool = False,
        gpt_attention_plugin: str = "auto",
        gemm_plugin: str = "auto",
        use_mcore_path: bool = True,
        reduce_fusion: bool = True,
        fp8_quantized: bool | None = None,
        fp8_kvcache: bool | None = None,
        gather_context_logits: bool = False,
        gather_generation_logits: bool = False,
        build_rank: int | None = 0,
        **earlier_names: Any,
    ) -> None:
        """Build a `.nemo` archive, a NeMo 2 folder or a qnemo checkpoint, and load it."""
        arguments = under_current_names(earlier_names, locals())
        options = build_options(self.export, arguments, bool(self.lora_ckpt_list)) | {"model_type": model_type}
        with live.on_rank(build_rank) as builds:
            if builds:
                self._export(Path(nemo_checkpoint_path), options, delete_existing_files, load_model)

    def export_hf_model(
        self,
        hf_model_path: FilePath,
        max_batch_size: int = 8,
        tensor_parallelism_size: int = 1,
        max_input_len: int = Default(256),
        max_output_len: int = Default(256),
        max_num_tokens: int | None = None,
        opt_num_tokens: int | None = None,
        dtype: str | None = None,
        max_seq_len: int | None = Default(512),
        gemm_plugin: str = "auto",
        remove_input_padding: bool = True,
        paged_context_fmha: bool = False,
        paged_kv_cache: bool = True,
        tokens_per_block: int = Default(128),
        multiple_profiles: bool = False,
        reduce_fusion: bool = False,
        max_beam_width: int = 1,
        use_refit: bool = False,
        model_type: str | None = None,
        delete_existing_files: bool = True,
    ) -> None:
        """Build a Hugging Face folder or hub model, and load it. Its config decides the architecture."""
        options = build_options(self.export_hf_model, locals(), bool(self.lora_ckpt_list))
        self._export(hf_model_path, options, delete_existing_files)

    def convert_to_safe_tensors(
        self,
        nemo_checkpoint_path: FilePath,
        model_type: str | None = None,
        delete_existing_files: bool = True,
        tensor_parallelism_size: int = 1,
        pipeline_parallelism_size: int = 1,
        gpus_per_node: int | None = None,
        use_parallel_embedding: bool = False,
        use_embedding_sharing: bool = False,
        dtype: str = "bfloat16",
    ) -> None:
        """Write `config.json`, `rank<i>.safetensors` and the tokenizer into `model_dir`."""
        options = build_options(self.convert_to_safe_tensors, locals(), has_adapters=False)
        options |= {"model_type": model_type, "backend": "native"}
        folder = Path(self.model_dir).expanduser()
        earlier = [file for pattern in _CONVERTED for file in sorted(folder.glob(pattern))]
        if earlier and not delete_existing_files:
            message = f"{earlier[0]} already exists. Set delete_existing_files=True to replace it."
            raise Error(grpc.StatusCode.ALREADY_EXISTS, "MODEL_EXISTS", message)
        self._export(Path(nemo_checkpoint_path), options, delete_existing_files, load=False)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".convert-") as scratch:
            self._repository.client.pull(MODEL, scratch, paths=["checkpoint", "tokenizer"])
            for stale in earlier:
                stale.unlink(missing_ok=True)
            for file in [path for path in Path(scratch).glob("*/**/*") if path.is_file()]:
                target = folder.joinpath(*file.relative_to(scratch).parts[1:])
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def build(
        self,
        model: Any,
        model_config: Any,
        model_type: str | None,
        gpus_per_node: int | None,
        tokenizer: Any,
        max_input_len: int = Default(1024),
        max_output_len: int = Default(1024),
        max_batch_size: int = 4,
        use_refit: bool = True,
        reshard_model: bool = False,
        use_mcore_path: bool = True,
    ) -> None:
        """Build and load a model in memory, or its state dict, whose tensors are whole rather than sharded."""
        options = build_options(self.build, locals(), bool(self.lora_ckpt_list))
        with tempfile.TemporaryDirectory(prefix="enginehouse-build-") as scratch:
            folder = Path(scratch)
            live.write_tokenizer(tokenizer, folder)
            (folder / "config.json").unlink(missing_ok=True)
            live.write_config(model_config, folder)
            write_state_dict(live.state_dict_of(model), folder)
            is_nemo = not (folder / "config.json").exists()
            self._export(folder, options | {"model_type": model_type if is_nemo else None}, replace=True)

    def refit(self, model: Any, model_config: Any = None, use_mcore_path: bool = True) -> None:
        """Swap in new weights of the same shapes. Prompt tables and LoRA adapters stay."""
        client = self._served()
        client.refit(MODEL, live.state_dict_of(model), adapters="keep")
        self.model = client.get_model(MODEL)
        client.collect_garbage()

    def get_hf_model_dtype(self, model_dir: FilePath) -> str | None:
        config = json.loads(Path(model_dir, "config.json").read_bytes())
        named = config.get("torch_dtype") or config.get("dtype") or config.get("pretrained_config", {}).get("dtype")
        return named or ("float16" if config.get("fp16") else "bfloat16" if config.get("bf16") else None)

    def _export(self, source: FilePath, options: dict[str, Any], replace: bool, load: bool = True) -> None:
        # NeMo checks no length against the model or the others, and its table size is a budget for all tables.
        self._repository.publish(source, replace, options | {"clamp_limits": True, "task": "generate"})
        self.model = None
        if load:
            self._load()
