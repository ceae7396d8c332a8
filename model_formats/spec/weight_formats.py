"""How a matrix's values are stored and rounded. Each matrix of a layer has a format of its own."""

from typing import Literal

from model_formats.spec.base import Strict, TensorInfo, Tensors

# The largest finite float8_e4m3fn.
FP8_MAX = 448.0
MXFP4_GROUP = 32
NVFP4_GROUP = 16
Codes = Literal["fp8", "int8", "int4", "nvfp4"]


class _Format(Strict, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def lossy(self) -> bool:
        """Whether the map differs from that of the source's weights expanded to floats."""
        return self.kind not in ("float", "mxfp4")

    @property
    def rounds_inputs(self) -> Codes | None:
        """To which type."""
        return "fp8" if self.kind == "fp8" else None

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


class Packed(_Format, frozen=True, kw_only=True, tag="packed"):
    """Codes with scales, in a layout that belongs to no GPU. With G groups in a row, it stores:

        weight [out, in]    E4M3 numbers, or unsigned bytes; with 4 bits [out, in / 2], the first in a byte's low half
        weight_scales [out, G]    weight_zeros [out, G]    weight_global_scales [out, 1], for NVFP4
        group_index [in]    smoothing_scale [in]    input_scale [1]

    A value is (its number - its zero point) * its scales. NVFP4's numbers are E2M1, and an integer's zero point is the
    middle of its range unless it is stored. A scale that a source shares among rows is repeated for each.
    """

    codes: Codes
    # Columns that share a scale; None for a whole row.
    group: int | None = None
    scale_dtype: Literal["float32", "float16", "bfloat16", "float8_e4m3fn"] = "float32"
    zero_points: bool = False
    # A group's columns are not neighbours, and `group_index` gives each column's group: GPTQ's `g_idx`.
    act_order: bool = False
    # The input is first multiplied by `smoothing_scale`: AWQ's and SmoothQuant's `pre_quant_scale`.
    smoothed: bool = False
    # The input is rounded to the type of the codes: by `input_scale`, or by the largest value of each token or of
    # each of its groups. NVFP4 is "static", and has scales for its groups as well.
    inputs: Literal["static", "token", "group"] | None = None
    # The values are the source's own.
    from_source: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "nvfp4") else 8

    @property
    def lossy(self) -> bool:
        return self.inputs is not None or not self.from_source

    @property
    def rounds_inputs(self) -> Codes | None:
        return self.codes if self.inputs else None

    def tensors(self, weight: TensorInfo) -> Tensors:
        *rows, columns = weight.shape
        by_inputs = weight.axis == len(rows)
        dtype = "float8_e4m3fn" if self.codes == "fp8" else "uint8"
        yield "weight", weight._replace(shape=(*rows, columns * self.bits // 8), dtype=dtype)
        groups = weight._replace(shape=(*rows, -(-columns // (self.group or columns))))
        yield "weight_scales", groups._replace(dtype=self.scale_dtype)
        if self.zero_points:
            yield "weight_zeros", groups._replace(dtype="uint8")
        if self.codes == "nvfp4":
            yield "weight_global_scales", weight._replace(shape=(*rows, 1), dtype="float32")
        if self.act_order:
            yield "group_index", TensorInfo((*rows[:-1], columns), "int32")
        if self.smoothed:
            yield "smoothing_scale", TensorInfo((*rows[:-1], columns), "float32", len(rows) - 1 if by_inputs else None)
        if self.inputs == "static":
            yield "input_scale", TensorInfo((*rows[:-1], 1), "float32")


WeightFormat = Float | Int8 | Int4 | Fp8 | Mxfp4 | Packed
INT4_GPTQ = Packed(codes="int4", group=128, scale_dtype="float16", zero_points=True)
INT8_DYNAMIC = Packed(codes="int8", inputs="token")
# By the value of the build option `quantization`.
FORMATS: dict[str | None, WeightFormat] = {
    None: Float(),
    "none": Float(),
    "int8": Int8(),
    "int8-dynamic": INT8_DYNAMIC,
    "int4": Int4(),
    "int4-gptq": INT4_GPTQ,
    "fp8": Fp8(),
    "fp8-dynamic": Packed(codes="fp8", inputs="token"),
}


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
