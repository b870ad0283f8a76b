"""Lowering rules for products of narrow types."""

from typing import Any

from regblock.graph.blocked import BlockedContract
from regblock.graph.core import Tensor
from regblock.graph.quantised import GroupedContract
from regblock.kernels.blocked import Records, blocked_gemm
from regblock.kernels.gemm import Matrix, gemm
from regblock.lower.binding import Retyped
from regblock.lower.fusion import Lazy, Output
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import Stored, standing_for
from regblock.lower.rules.products import right_operand, tiles_for


@lowers(GroupedContract)
def _grouped(lowering: Lowering, tensor: Tensor, operation: GroupedContract) -> Lazy:
    """The left operand is read as words, so it must start a buffer of ours: inputs are aligned only to elements."""
    left, right = tensor.inputs
    elements, tiles = lowering.contiguous(left), tiles_for(lowering, right)
    assert elements.buffer is not None
    if elements.offset != 0 or (elements.buffer.kind == "input" and operation.product.group > 1):
        elements = lowering.copy(Lazy.of(elements).attributed(tensor.origin), "prepare_inputs")
    assert elements.buffer is not None
    shape = (*left.shape[:-1], *right.shape[-2:])
    words = Retyped(Stored.filling(elements.buffer, shape[:-1]), tiles[0].instruction.left_item)
    rows, panels = standing_for(Matrix, words), right_operand(lowering, right)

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
