"""Integer products on the target's narrow instructions, exactly.

Each instruction fixes its operands' signedness. An operand of the other kind is moved by 128 together with its zero
point, and zero points are then taken off the sums:

    (a - p)(b - q) = a b - p * column sums of (b - q) - q * row sums of a
"""

from collections.abc import Callable, Sequence

import numpy as np

from regblock.dtypes import DType, NarrowTypes, Product
from regblock.graph import build
from regblock.graph.core import Tensor, make
from regblock.graph.grouping import group_members, grouped_product, right_panels
from regblock.graph.movement import known_through_views
from regblock.graph.quantised import IntegerConvolution, IntegerProduct, centred, is_zero
from regblock.graph.sources import constant
from regblock.graph.windows import Convolution
from regblock.shapes import extents

_EXACT_IN_FLOAT = 2**24 // 255**2  # the most products of centred bytes whose sum float32 always holds


def as_type(x: Tensor, dtype: DType) -> Tensor:
    """Bytes as int8 or uint8, moved by 128 if they were the other."""
    return x if x.dtype is dtype else build.cast(build.apply("xor", x, -128 if x.dtype.kind == "i" else 128), dtype)


def _is_safe(product: Product, right: Tensor) -> bool:
    """A saturating instruction is used only where the weights prove that it can't saturate."""
    if product.largest_pair is None:
        return True
    weights = known_through_views(right)
    if weights is None:
        return False
    firsts, seconds = weights[..., :-1:2, :].astype(np.int16), weights[..., 1::2, :]
    return int(np.abs(firsts + seconds).max(initial=0)) <= product.largest_pair


def best_product(products: Sequence[Product], right: Tensor) -> Product:
    """For int8 `right`."""
    return next(each for each in products if each.sums is DType.int32 and _is_safe(each, right))


def _sum(x: Tensor, axis: int) -> Tensor:
    return build.reduce_axes("add", build.cast(x, DType.int32), [axis])


def _multiply(
    types: NarrowTypes, inputs: Sequence[Tensor], rows_of: Callable[[Tensor, Tensor], Tensor] = lambda a, zero: a
) -> Tensor:
    """`rows_of(a, zero)` makes the left matrix, once `a` has the instruction's type."""
    a, b, a_zero, b_zero = inputs
    b, b_zero = as_type(b, DType.int8), as_type(b_zero, DType.int8)
    product = best_product(types.products, b)
    if product.left is DType.int16:
        a, a_zero = build.cast(centred(a, a_zero), DType.int16), constant(0, DType.int16)
    else:
        a, a_zero = as_type(a, product.left), as_type(a_zero, product.left)
    a = rows_of(a, a_zero)
    sums = grouped_product(a, right_panels(b, product), product)
    terms = []
    if product.crossed:
        first, second, third, fourth = (build.cast(member, DType.int32) for member in group_members(b, 4))
        terms.append(_sum(build.add(build.multiply(first, third), build.multiply(second, fourth)), -2))
    if not is_zero(a_zero):
        terms.append(build.multiply(build.cast(a_zero, DType.int32), _sum(centred(b, b_zero), -2)))
    if not is_zero(b_zero):
        terms.append(build.multiply(_sum(a, -1), build.cast(b_zero, DType.int32)))
    for term in terms:
        sums = build.subtract(sums, term)
    return sums


def _convolve(types: NarrowTypes, convolution: Convolution, inputs: Sequence[Tensor]) -> Tensor | None:
    x, weights, x_zero, weight_zero = inputs
    shape, depth = convolution.result(x, weights)[0], extents.product(weights.shape[:-1])
    if convolution.groups > 1:  # each group's product would be too small for a tile
        if not isinstance(depth, int) or depth > _EXACT_IN_FLOAT:
            return None
        operands = (build.cast(centred(*pair), DType.float32) for pair in ((x, x_zero), (weights, weight_zero)))
        return build.cast(make(convolution, *operands), DType.int32)

    def windows(image: Tensor, zero: Tensor) -> Tensor:
        return build.reshape(convolution.window.patches(image, zero), (extents.product(shape[:-1]), depth))

    matrix = build.reshape(weights, (depth, shape[-1]))
    return build.reshape(_multiply(types, (x, matrix, x_zero, weight_zero), windows), shape)


def use_instructions(types: NarrowTypes, tensor: Tensor) -> Tensor | None:
    operation = tensor.operation
    if isinstance(operation, IntegerConvolution):
        return _convolve(types, operation.convolution, tensor.inputs)
    return _multiply(types, tensor.inputs) if isinstance(operation, IntegerProduct) else None
