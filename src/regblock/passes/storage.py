"""Stores float32 weights in 16 bits when all of them survive that. Results don't change; memory traffic halves."""

from collections.abc import Sequence

import numpy as np

from regblock.dtypes import Array, DType, NarrowTypes
from regblock.graph import build
from regblock.graph.arithmetic import Contract, Map
from regblock.graph.core import Operation, Tensor, make
from regblock.graph.grouping import grouped_product, right_panels
from regblock.graph.layout import Convert, PanelLayout, RowMajor, layout_of
from regblock.graph.movement import Take
from regblock.graph.rewrite import arguments
from regblock.graph.sources import Constant, constant
from regblock.passes.sharing import once_for_each

_SMALLEST = 2**15  # elements; fewer stay in the cache anyway
_CHUNK = 2**16  # elements checked at a time, so that ordinary weights are turned down at once


def sixteen_bits(array: Array, dtype: DType) -> Array | None:
    """The bits of float32 `array` as `dtype`, in uint16 and in the same memory order, or None if any value changes."""
    narrowed = np.empty_like(array, np.uint16)
    chunks = np.nditer(
        [array, narrowed], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_CHUNK
    )
    with chunks, np.errstate(all="ignore"):
        for values, bits in chunks:
            if dtype is DType.bfloat16:
                if np.bitwise_or.reduce(values.view(np.uint32)) & 0xFFFF:
                    return None
                np.right_shift(values.view(np.uint32), 16, out=bits, casting="unsafe")
            else:
                bits.view(np.float16)[...] = values
                if not np.array_equal(bits.view(np.float16).astype(np.float32), values):
                    return None
    return narrowed


@once_for_each
def _shared_bits(source: Constant, dtype: DType) -> Array | None:
    return sixteen_bits(source.array, dtype)


def _narrowed(weights: Tensor, dtypes: Sequence[DType], smallest: int = _SMALLEST) -> tuple[Array, DType] | None:
    source = weights.operation
    if isinstance(source, Constant) and weights.dtype is DType.float32 and source.array.size >= smallest:
        for dtype in dtypes:
            if (bits := _shared_bits(source, dtype)) is not None:
                return bits, dtype
    return None


def sixteen_bit_product(
    types: NarrowTypes, operation: Operation, left: Tensor, bits: Array, dtype: DType, rounds_left: bool
) -> Tensor:
    """`left` by weights of `dtype`. An instruction for that type serves if `left` may be rounded to it too."""
    product = next((each for each in types.products if each.right is dtype), None)
    if product and rounds_left and layout_of(left) == RowMajor():
        return grouped_product(left, right_panels(constant(bits), product), product)
    return make(operation, left, make(Convert(PanelLayout(holds=dtype)), constant(bits)))


def store_narrow(types: NarrowTypes, tensor: Tensor) -> Tensor | None:
    """Where widening float16 takes many instructions, only a model that asks for that type is stored in it."""
    cheap = (DType.bfloat16, DType.float16)[: 1 + types.converts_float16]
    if isinstance(tensor.operation, Contract):
        left, right = tensor.inputs
        asked = [x.dtype for x in arguments(left, "cast") if x.dtype.is_float and x.dtype.bits == 16]
        if found := _narrowed(right, asked, 2) or _narrowed(right, cheap):
            return sixteen_bit_product(types, tensor.operation, left, *found, found[1] in asked)
    if isinstance(tensor.operation, Take) and (found := _narrowed(tensor.inputs[0], cheap)):
        bits, dtype = found
        if dtype is DType.float16:
            return build.cast(
                make(Take(), make(Map("reinterpret", dtype), constant(bits)), tensor.inputs[1]), DType.float32
            )
        taken = build.cast(make(Take(), constant(bits), tensor.inputs[1]), DType.uint32)
        return make(Map("reinterpret", DType.float32), build.multiply(taken, 2**16))
    return None
