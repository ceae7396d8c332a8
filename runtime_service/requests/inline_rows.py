"""Arrays that come inside a request go to the worker as files."""

import math
import uuid
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from model_executors.protocol import Rows, TensorFile
from model_formats.adapters.tables import PromptTable, write_table
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.inputs import Tensor
from service_core.digests import digest_file
from service_core.errors import InvalidArgument
from service_core.store.files import disk_errors

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def write_prompt_embeddings(instance: ModelInstance, tensor: Tensor) -> Rows:
    stack = instance.spec.encoder or instance.spec.decoder
    count = _row_count(tensor, "prompt_embeddings", stack.hidden_size)
    _check_count(count, "prompt_embeddings", "max_virtual_tokens", instance.limits.max_virtual_tokens)
    return _write(_read(tensor, "prompt_embeddings", stack.dtype), instance.scratch)


def write_encoder_output(instance: ModelInstance, tensor: Tensor, mask: tuple[bool, ...]) -> Rows:
    decoder = instance.spec.decoder
    count = _row_count(tensor, "encoder_output", decoder.encoder_hidden_size)
    if mask and (len(mask) != count or not any(mask)):
        raise _invalid(f"encoder_mask needs {count} values, one for each row, and must keep at least one.")
    _check_count(sum(mask) or count, "encoder_output", "max_input_len", instance.limits.max_input_len)
    rows = _read(tensor, "encoder_output", decoder.dtype)
    return _write(rows[np.array(mask)] if mask else rows, instance.scratch)


def _row_count(tensor: Tensor, field: str, width: int | None) -> int:
    if len(tensor.shape) != 2 or tensor.shape[0] < 1 or tensor.shape[1] != width:
        raise _invalid(f"{field} has the shape {list(tensor.shape)}; this model takes [rows, {width}].")
    size = math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]
    if len(tensor.data) != size:
        raise _invalid(f"{field} has {len(tensor.data)} bytes of data, but its shape and dtype need {size}.")
    return tensor.shape[0]


def _read(tensor: Tensor, field: str, model_dtype: str) -> NDArray[np.float32]:
    if tensor.dtype == "bfloat16":
        values = (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor.data, np.dtype(tensor.dtype).newbyteorder("<")).astype(np.float32)
    largest = np.finfo(np.float16 if model_dtype == "float16" else np.float32).max
    if not np.abs(values).max() <= largest:
        raise _invalid(f"{field} holds NaN, or values too large for the model's {model_dtype}.")
    return values.reshape(tensor.shape)


def _check_count(count: int, field: str, limit_name: str, limit: int) -> None:
    if count > limit:
        raise _invalid(f"{field} has {count} rows, but the model's {limit_name} is {limit}. Build it with more.")


def _write(rows: NDArray[np.float32], folder: Path) -> Rows:
    path = folder / f"{uuid.uuid4().hex}.safetensors"
    with disk_errors(folder):
        write_table(path, PromptTable(rows))
    return Rows(TensorFile(digest_file(path), str(path)), len(rows))


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument("INVALID_TENSOR", message)
