"""Lowering rules that claim softmax, norms and attention for their tuned kernels."""

from typing import Any

from regblock.dtypes import DType
from regblock.graph.composites import Attention, Normalize, Softmax
from regblock.graph.core import Tensor
from regblock.graph.movement import View
from regblock.kernels.attention import Inputs, Settings, Sizes, attention
from regblock.kernels.norm import normalize
from regblock.kernels.softmax import softmax
from regblock.lower.fusion import Lazy, Output
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import standing_for


@lowers(Softmax)
def _softmax(lowering: Lowering, tensor: Tensor, operation: Softmax) -> Lazy:
    source = lowering.strided(tensor.inputs[0])
    return lowering.defer(tensor, tensor.shape, lambda output: (softmax, tensor.shape, source, output))


@lowers(Normalize)
def _normalize(lowering: Lowering, tensor: Tensor, operation: Normalize) -> Lazy:
    arguments = (tensor.shape, lowering.with_contiguous_rows(tensor.inputs[0]), operation.centre, operation.epsilon)
    return lowering.defer(tensor, tensor.shape, lambda output: (normalize, *arguments, output))


@lowers(Attention, when=lambda tensor: tensor.dtype is DType.float32)
def _attention(lowering: Lowering, tensor: Tensor, operation: Attention) -> Lazy:
    """The result is stored with the heads inside the queries, which is the order that models ask for next."""
    queries, keys, values, *bias = map(lowering.strided, tensor.inputs)
    *batch, count, depth = queries.shape
    settings = Settings(lowering.machine.tile(tensor.dtype), operation.scale, operation.zero_nan)
    sizes = standing_for(Sizes, tuple(batch), count, keys.shape[-2], depth, values.shape[-1])
    inputs = standing_for(Inputs, queries, keys, values, bias[0] if bias else None)
    order = list(range(tensor.rank))
    if tensor.rank > 3:
        order.insert(1, order.pop(-2))
    shape = tuple(tensor.shape[axis] for axis in order)
    logical = View.of_axes(shape, tuple(map(order.index, range(tensor.rank))), tensor.shape)

    def call(output: Output) -> tuple[Any, ...]:
        return attention, settings, sizes, inputs, output.viewed(logical)

    return lowering.defer(tensor, shape, call).viewed(logical)
