"""The build options that shape the checkpoint itself."""

from typing import Any, Literal

from model_formats.families.rules import Stack
from model_formats.generation_defaults import GenerationDefaults
from model_formats.spec.stack import ModelSpec, Sharding, StackSpec
from model_formats.spec.weight_formats import Fp8, Packed
from service_core.options.build import BuildOptions, tasks_of


def apply_options(stack: Stack, options: BuildOptions, generation: GenerationDefaults) -> Stack:
    keys: dict[str, Any] = {}
    if stack.spec.cross_attention:
        keys = {
            "skip_cross_kv": options.skip_cross_kv,
            "use_implicit_relative_attention": options.implicit_relative_attention,
            "decoder_start_token_id": generation.decoder_start_id,
            "eos_token_id": generation.end_ids[0] if generation.end_ids else None,
            "pad_token_id": generation.pad_id,
        }
    sharding = Sharding(tp=options.tp, pp=options.pp, embedding_axis=_embedding_axis(stack.spec, options))
    keyed = Stack(stack.spec, stack.rules, {**stack.config, **keys})
    return keyed.with_spec(dtype=options.dtype or stack.spec.dtype, sharding=sharding)


def option_complaints(spec: ModelSpec, options: BuildOptions) -> list[str]:
    decoder, split_columns = spec.decoder, options.embedding_sharding_dim == 1
    calibrated = options.quantization if options.quantization in ("fp8", "int4-gptq") else options.kv_cache_quantization
    packed = any(isinstance(format, Packed) and format.from_source for format in decoder.weight_formats)
    found = {
        "embedding_sharding_dim needs use_parallel_embedding": split_columns and not options.use_parallel_embedding,
        "use_embedding_sharing needs a head that is tied to the embedding, and this model's is not": (
            options.use_embedding_sharing and not decoder.tied_head
        ),
        "use_embedding_sharing needs embedding_sharding_dim=0, the axis along which the head is split": (
            options.use_embedding_sharing and split_columns and options.tp > 1
        ),
        "implicit_relative_attention is for models with relative positions, such as T5": (
            options.implicit_relative_attention and not decoder.relative
        ),
        f"{calibrated} is calibrated on text, and this model reads an encoder's features; use quantization=int8": (
            calibrated and decoder.cross_attention and not spec.encoder
        ),
        "quantization=int4-gptq needs a tuned implementation, whose layers run one at a time; use int4": (
            options.quantization == "int4-gptq" and decoder.hf_model
        ),
        "skip_cross_kv is for encoder-decoder models": options.skip_cross_kv and not decoder.cross_attention,
        f"quantization={options.quantization} cannot be applied to a source that is already fp8": (
            Fp8() in decoder.weight_formats and options.quantization not in (None, "none", "fp8")
        ),
        f"quantization={options.quantization} cannot be applied to a checkpoint that is already packed": (
            packed and options.quantization
        ),
    }
    return [complaint for complaint, applies in found.items() if applies] + _task_complaints(decoder, options)


def _task_complaints(stack: StackSpec, options: BuildOptions) -> list[str]:
    own = stack.pooler.task if stack.pooler else "generate"
    complaints = []
    if options.task not in (None, *tasks_of(own)):
        complaints.append(f"task={options.task} does not suit this model, which can only {' or '.join(tasks_of(own))}")
    if stack.pooler:
        useless = ["max_output_len", "max_beam_width", "max_virtual_tokens", "drafter"]
        useless += [] if stack.causal else ["kv_cache_quantization"]
        complaints += [
            f"{name} does not apply to a model that only pools" for name in useless if getattr(options, name)
        ]
    return complaints


def _embedding_axis(spec: StackSpec, options: BuildOptions) -> Literal[0, 1] | None:
    # A table can be shared only if it is split like the head. TensorRT-LLM's Gemma always splits it.
    implied = options.tp > 1 and (options.use_embedding_sharing or spec.architecture.startswith("Gemma"))
    return options.embedding_sharding_dim if options.use_parallel_embedding or implied else None
