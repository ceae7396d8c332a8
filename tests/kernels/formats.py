"""Each weight format, made from a float matrix."""

from functools import partial

import pytest
import torch

from model_executors.native.kernels.weight import (
    dense_weight,
    fp8_weight,
    int4_weight,
    int8_weight,
    mxfp4_weight,
    to_fp8,
    zero_point_weight,
)


def fp8(matrix, bias):
    scale = matrix.float().abs().amax((-2, -1))[..., None] / 448
    return fp8_weight(to_fp8(matrix / scale[..., None], 1.0), scale, 2**-6, matrix.dtype, bias)


def random_bytes(low, high, matrix, group=1):
    shape = *matrix.shape[:-1], -(-matrix.shape[-1] // group)
    return torch.randint(low, high, shape, dtype=torch.uint8, device=matrix.device)


def zero_point(matrix, bias, group):
    """Random codes, of about the matrix's spread."""
    zeros = random_bytes(0, 16, matrix, group)
    steps = (0.5 + torch.rand_like(zeros, dtype=torch.float32)) * matrix.float().std() / 6
    return zero_point_weight(random_bytes(0, 16, matrix), steps, zeros, group, matrix.dtype, bias)


def mxfp4(matrix, bias):
    middle = 127 + int((matrix.float().std() / 3).log2())
    return mxfp4_weight(
        random_bytes(0, 16, matrix), random_bytes(middle - 2, middle + 1, matrix, 32), matrix.dtype, bias
    )


FORMATS = {"float": dense_weight, "int8": int8_weight, "int4": int4_weight, "fp8": fp8, "mxfp4": mxfp4}
FORMATS |= {f"zero{group}": partial(zero_point, group=group) for group in (32, 64, 128)}


def on_gpu(*values):
    """A case that only a GPU's tiles make new, or that takes the interpreter too long."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def inputs(bench, *shape):
    """Numbers that FP8 holds exactly, so that both sides multiply the same ones."""
    return to_fp8(bench.randn(*shape), 1.0).to(bench.dtype).clamp(-6, 6)
