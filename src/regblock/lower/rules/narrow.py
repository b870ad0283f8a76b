"""Lowering rules for products of narrow types."""

from dataclasses import replace
from typing import Any

from regblock.dtypes import Product
from regblock.graph.blocked import BlockedContract
from regblock.graph.core import Tensor
from regblock.graph.quantised import GroupedContract
from regblock.graph.windows import Unfold
from regblock.kernels.blocked import Records, blocked_gemm
from regblock.kernels.gemm import gemm
from regblock.kernels.staging import Matrix
from regblock.lower.binding import Retyped
from regblock.lower.fusion import Lazy, Output
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import Stored, standing_for
from regblock.lower.rules.convolution import left_operand
from regblock.lower.rules.products import right_operand, tiles_for
from regblock.shapes import extents


def _words(lowering: Lowering, tensor: Tensor, product: Product) -> Retyped:
    """The last axis in groups. They must start a buffer of ours, since an input is aligned only to its elements."""
    elements = lowering.contiguous(tensor)
    assert elements.buffer is not None
    if elements.offset != 0 or (elements.buffer.kind == "input" and product.group > 1):
        elements = lowering.copy(Lazy.of(elements).attributed(tensor.origin), "prepare_inputs")
    assert elements.buffer is not None
    shape = (*tensor.shape[:-1], extents.floor_divide(tensor.shape[-1], product.group))
    return Retyped(Stored.filling(elements.buffer, shape), product.item(product.left))


@lowers(GroupedContract)
def _grouped(lowering: Lowering, tensor: Tensor, operation: GroupedContract) -> Lazy:
    left, right = tensor.inputs
    tiles, panels = tiles_for(lowering, right), right_operand(lowering, right)
    shape = (*left.shape[:-1], *right.shape[-2:])
    if isinstance(left.operation, Unfold):
        image = _words(lowering, left.inputs[0], operation.product)
        rows = replace(left_operand(lowering, left), image=image, channels=image.stored.shape[-1])
    else:
        rows = standing_for(Matrix, _words(lowering, left, operation.product))

    def call(output: Output) -> tuple[Any, ...]:
        return gemm, *tiles, shape, rows, panels, output

    return lowering.defer(tensor, tensor.shape, call)


@lowers(BlockedContract)
def _blocked(lowering: Lowering, tensor: Tensor, operation: BlockedContract) -> Lazy:
    left, right = tensor.inputs
    rows, records = (
        lowering.strided(left),
        standing_for(Records, right_operand(lowering, right).source, operation.blocking),
    )

    def call(output: Output) -> tuple[Any, ...]:
        return blocked_gemm, *tiles_for(lowering, right), (*left.shape, right.shape[1]), rows, records, output

    return lowering.defer(tensor, tensor.shape, call)
