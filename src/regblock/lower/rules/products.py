"""Lowering rules for matrix products and their packed operands."""

from typing import Any

from regblock.graph.arithmetic import Contract
from regblock.graph.core import Tensor
from regblock.graph.layout import Convert, Interpret, PanelLayout, layout_of
from regblock.kernels.gemm import Matrix, Packed, Unpacked, gemm
from regblock.kernels.pack import pack_matrices
from regblock.lower.fusion import Lazy, Output
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import Stored, standing_for
from regblock.shapes import extents, strides
from regblock.shapes.guards import Guard
from regblock.shapes.polynomial import Shape


def panel_shape(lowering: Lowering, tensor: Tensor) -> Shape:
    """(*batch, panels, K, panel width): how a tensor in `PanelLayout` lies in memory."""
    *batch, depth, columns = tensor.shape
    tile = lowering.machine.tile(tensor.dtype)
    width = tile.vectors * lowering.lane_count(tile.instruction.lanes)
    return *batch, extents.ceiling_divide(columns, width), depth, width


@lowers(Convert, when=lambda tensor: layout_of(tensor) == PanelLayout())
def _pack(lowering: Lowering, tensor: Tensor, operation: Convert) -> Lazy:
    source, result = lowering.strided(tensor.inputs[0]), lowering.allocate(panel_shape(lowering, tensor), tensor.dtype)
    tile = lowering.machine.tile(tensor.dtype)
    lowering.step((tensor.origin,), pack_matrices, tile, tensor.shape, source, result.buffer, term="prepare_inputs")
    return Lazy.of(result)


@lowers(Interpret, when=lambda tensor: layout_of(tensor) == PanelLayout())
def _interpret(lowering: Lowering, tensor: Tensor, operation: Interpret) -> Lazy:
    memory = lowering.contiguous(tensor.inputs[0])
    for found, needed in zip(memory.shape, panel_shape(lowering, tensor), strict=True):
        message = "it was packed for another tile or vector length (an extent is {}, not {}); pack it again"
        lowering.plan.actions.append(Guard(extents.equal(found, needed), "the right operand", message, (found, needed)))
    return Lazy.of(memory)


@lowers(Contract)
def _contract(lowering: Lowering, tensor: Tensor, operation: Contract) -> Lazy:
    left, right = tensor.inputs
    tiles = lowering.machine.tile(tensor.dtype), lowering.machine.row_tile(tensor.dtype)
    rows, columns = standing_for(Matrix, lowering.strided(left)), lowering.strided(right)
    if layout_of(right) == PanelLayout():
        steps = strides.contiguous(panel_shape(lowering, right))[:-3]
        panels = standing_for(Packed, Stored(columns.buffer, 0, right.shape[:-2], steps))
    else:
        panels = standing_for(Unpacked, columns)

    def call(output: Output) -> tuple[Any, ...]:
        return gemm, *tiles, (*left.shape, right.shape[-1]), rows, panels, output

    return lowering.defer(tensor, tensor.shape, call)
