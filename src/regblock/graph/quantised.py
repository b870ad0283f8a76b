"""Quantised arithmetic. Each composite's `expand` is its definition; passes/integers.py finds the fast way."""

from dataclasses import dataclass

from regblock.dtypes import DType, Product
from regblock.errors import ModelError
from regblock.graph import build
from regblock.graph.core import Composite, Operation, Tensor, make
from regblock.graph.movement import known_through_views
from regblock.graph.windows import Convolution
from regblock.shapes.polynomial import Shape

BYTES = (DType.int8, DType.uint8)
_ROUNDER = 1.5 * 2**23  # next to it float32 holds only integers, so adding it rounds


def is_zero(tensor: Tensor) -> bool:
    """Whether every element is known to be 0."""
    values = known_through_views(tensor)
    return values is not None and values.dtype != object and not values.any()


def centred(values: Tensor, zero: Tensor, dtype: DType = DType.int32) -> Tensor:
    wide = build.cast(values, dtype)
    return wide if is_zero(zero) else build.subtract(wide, build.cast(zero, dtype))


def saturated(x: Tensor, zero: Tensor) -> Tensor:
    """`x` rounded to even, plus `zero`, clamped to the latter's type. NaN gives the lowest value."""
    shift = build.cast(zero, x.dtype)
    low, high = (build.subtract(limit, shift) for limit in zero.dtype.limits)
    above = build.select(build.less(low, x), x, low)
    clamped = build.select(build.less(above, high), above, high)
    rounded = build.subtract(build.add(clamped, _ROUNDER), build.subtract(_ROUNDER, shift))
    return build.cast(rounded, zero.dtype)


@dataclass(frozen=True)
class Dequantize(Composite):
    """`(values - zero) * scale`, in float32. The scale and the zero point broadcast to the values' shape."""

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return inputs[0].shape, DType.float32

    def expand(self, *inputs: Tensor) -> Tensor:
        values, scale, zero = inputs
        working = DType.float32 if zero.dtype.is_float else DType.int32
        return build.multiply(build.cast(centred(values, zero, working), DType.float32), scale)


@dataclass(frozen=True)
class IntegerProduct(Composite):
    """`(a - a_zero) @ (b - b_zero)` of 8-bit (*batch, M, K) and (*batch, K, N), wrapping in int32.

    The zero points have their operands' types, and broadcast to (*batch, M, 1) and (*batch, 1, N).
    """

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], inputs[1].shape[-1]), DType.int32

    def expand(self, *inputs: Tensor) -> Tensor:
        a, b, a_zero, b_zero = inputs
        return build.matmul(centred(a, a_zero), centred(b, b_zero))


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """`IntegerProduct` with the shapes and broadcasting of `build.matmul`."""
    if a.dtype not in BYTES or b.dtype not in BYTES:
        raise ModelError(f"the operands must be int8 or uint8, not {a.dtype} and {b.dtype}")

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        rows, columns = a_zero, b_zero
        if rows.rank:  # the batch may have been flattened into the rows
            rows = build.broadcast_to(rows, (*(a if right.rank == 2 else left).shape[:-1], 1))
            rows = build.reshape(rows, (*left.shape[:-1], 1))
        if columns.rank:
            columns = build.broadcast_to(columns, build.with_extent(right.shape, right.rank - 2, 1))
        return make(IntegerProduct(), left, right, rows, columns)

    return build.matmul(a, b, multiply)


@dataclass(frozen=True)
class IntegerConvolution(Composite):
    """The same for a convolution. The image's zero point is a scalar, and the weights' a scalar or one per filter."""

    convolution: Convolution

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return self.convolution.result(*inputs[:2])[0], DType.int32

    def expand(self, *inputs: Tensor) -> Tensor:
        x, weights, x_zero, weight_zero = inputs
        return self.convolution.expand(centred(x, x_zero), centred(weights, weight_zero))


@dataclass(frozen=True)
class GroupedContract(Operation):
    """The product by one of the target's narrow instructions, of left elements and of right items in panels."""

    product: Product

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], inputs[1].shape[-1]), self.product.sums
