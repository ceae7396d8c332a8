"""How a matrix's values are stored and rounded. Each matrix of a layer has a format of its own."""

from model_formats.spec.base import Strict, TensorInfo, Tensors

# The largest finite float8_e4m3fn.
FP8_MAX = 448.0
MXFP4_GROUP = 32


class _Format(Strict, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def tensors(self, weight: TensorInfo) -> Tensors:
        """What is stored for a matrix that would be `weight` in floats, by suffix."""
        yield "weight", weight


class Float(_Format, frozen=True, tag="float"):
    """In the stack's dtype."""


class Int8(_Format, frozen=True, tag="int8"):
    """Stored as floats, which the executor rounds with a scale for each row."""


class Int4(_Format, frozen=True, tag="int4"):
    """Stored as floats, which the executor rounds in groups."""


class Fp8(_Format, frozen=True, tag="fp8"):
    """The real value is the stored one times `weight_scale`. Inputs are divided by `input_scale` and cast too."""

    def tensors(self, weight: TensorInfo) -> Tensors:
        yield "weight", weight._replace(dtype="float8_e4m3fn")
        yield "weight_scale", TensorInfo((*weight.shape[:-2], 1), "float32")
        yield "input_scale", TensorInfo((1,), "float32")


class Mxfp4(_Format, frozen=True, tag="mxfp4"):
    """Two E2M1 numbers in a byte, the first in its low half. Each 32 are multiplied by 2 ** (their exponent - 127)."""

    def tensors(self, weight: TensorInfo) -> Tensors:
        *rows, columns = weight.shape
        groups = -(-columns // MXFP4_GROUP)
        yield "weight", weight._replace(shape=(*rows, columns // 2), dtype="uint8")
        # A cut through the inputs may fall inside a group.
        yield (
            "weight_exponents",
            TensorInfo((*rows, groups), "uint8", None if weight.axis == len(rows) else weight.axis),
        )


WeightFormat = Float | Int8 | Int4 | Fp8 | Mxfp4
# By the value of the build option `quantization`.
FORMATS: dict[str | None, WeightFormat] = {None: Float(), "int8": Int8(), "int4": Int4(), "fp8": Fp8()}


class Matrix(Strict, frozen=True, kw_only=True):
    """One linear map of a block."""

    format: WeightFormat = Float()
    bias: bool = False

    def tensors(self, name: str, weight: TensorInfo) -> Tensors:
        """`weight` is [out, in] or [experts, out, in]. A map that is split by its inputs keeps its bias whole."""
        first, *scales = self.format.tensors(weight)
        by_outputs = weight.axis == len(weight.shape) - 2
        bias = weight._replace(shape=weight.shape[:-1], axis=weight.axis if by_outputs else None)
        # The rank files keep this order.
        for suffix, info in (first, *([("bias", bias)] if self.bias else []), *scales):
            yield f"{name}.{suffix}", info
