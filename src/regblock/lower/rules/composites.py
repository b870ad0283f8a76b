"""Lowering rules that claim softmax and norms for their tuned kernels."""

from regblock.graph.composites import Normalize, Softmax
from regblock.graph.core import Tensor
from regblock.kernels.norm import normalize
from regblock.kernels.softmax import softmax
from regblock.lower.fusion import Lazy
from regblock.lower.lowering import Lowering, lowers


@lowers(Softmax)
def _softmax(lowering: Lowering, tensor: Tensor, operation: Softmax) -> Lazy:
    source = lowering.strided(tensor.inputs[0])
    return lowering.defer(tensor, tensor.shape, lambda output: (softmax, tensor.shape, source, output))


@lowers(Normalize)
def _normalize(lowering: Lowering, tensor: Tensor, operation: Normalize) -> Lazy:
    arguments = (tensor.shape, lowering.with_contiguous_rows(tensor.inputs[0]), operation.centre, operation.epsilon)
    return lowering.defer(tensor, tensor.shape, lambda output: (normalize, *arguments, output))
