"""Lower precision, where the user asks for it. It changes matrix products by constant float32 weights, and no more."""

import numpy as np

from regblock.dtypes import Array, DType, NarrowTypes
from regblock.graph import build
from regblock.graph.arithmetic import Contract
from regblock.graph.blocked import blocked_product
from regblock.graph.core import Tensor, make
from regblock.graph.quantised import IntegerProduct, saturated
from regblock.graph.sources import Constant, constant
from regblock.passes.storage import sixteen_bit_product

_INT4_BLOCK = 32
_LONGEST_SUM = 2**31 // 127**2


def _to_bfloat16(weights: Array) -> Array:
    """The bits, rounded to nearest even, of finite weights."""
    bits = weights.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _in_int8(left: Tensor, weights: Array) -> Tensor:
    """Symmetric scales: one for each column of the weights, and one for each row as it arrives."""
    scales = np.abs(weights).max(0) / np.float32(127)
    values = np.rint(weights / np.where(scales == 0, 1, scales)).clip(-127, 127).astype(np.int8)
    row_scales = build.divide(build.reduce_axes("maximum", build.apply("absolute", left), [1]), 127)
    zero = constant(0, DType.int8)
    rows = saturated(build.divide(left, row_scales), zero)
    sums = build.cast(make(IntegerProduct(), rows, constant(values), zero, zero), DType.float32)
    return build.multiply(build.multiply(sums, row_scales), constant(scales))


def _in_int4(left: Tensor, weights: Array) -> Tensor | None:
    """Each block's range, widened to hold 0, is cut into 15 steps."""
    starts = np.arange(0, len(weights), _INT4_BLOCK)
    low, high = np.minimum(np.minimum.reduceat(weights, starts), 0), np.maximum(np.maximum.reduceat(weights, starts), 0)
    scale = high / 15 - low / 15
    scale[scale == 0] = 1
    scales, zeros = (np.repeat(each, _INT4_BLOCK, 0)[: len(weights)] for each in (scale, np.rint(-low / scale)))
    values = (np.rint(weights / scales) + zeros).clip(0, 15).astype(np.uint8)
    return blocked_product(left, values, scales, zeros)


def lower_precision(precision: str, types: NarrowTypes, tensor: Tensor) -> Tensor | None:
    """Weights that the narrow type can't hold, such as infinities, stay as they are."""
    if precision == "exact" or not isinstance(tensor.operation, Contract) or tensor.dtype is not DType.float32:
        return None
    left, right = tensor.inputs
    if not isinstance(right.operation, Constant) or right.rank != 2 or 0 in right.shape:
        return None
    weights = right.operation.array
    largest = np.abs(weights).max()
    if precision == "fp16" and largest <= np.finfo(np.float16).max:
        return sixteen_bit_product(types, left, weights.astype(np.float16).view(np.uint16), DType.float16, False)
    if not largest < 2.0**127:
        return None
    if precision == "bf16":
        return sixteen_bit_product(types, left, _to_bfloat16(weights), DType.bfloat16, True)
    if precision == "int8" and len(weights) <= _LONGEST_SUM:
        return _in_int8(left, weights)
    return _in_int4(left, weights) if precision == "int4" else None
