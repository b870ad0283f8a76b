"""Lowering rules for convolution and pooling."""

from typing import Any

from regblock.graph.core import Tensor
from regblock.graph.windows import Convolution, Pool, Unfold, Window, WinogradConvolution
from regblock.kernels.depthwise import depthwise
from regblock.kernels.gemm import Matrix
from regblock.kernels.windows import Axis, Patches
from regblock.kernels.winograd import Problem, winograd
from regblock.lower.fusion import Lazy
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import standing_for
from regblock.shapes import extents


def _axes(window: Window, image: Tensor) -> tuple[Axis, ...]:
    fields = image.shape[1:-1], window.kernel, window.strides, window.dilations, window.before, window.output
    return tuple(standing_for(Axis, *each) for each in zip(*fields, strict=True))


@lowers(Unfold)
def _unfold(lowering: Lowering, tensor: Tensor, operation: Unfold) -> Lazy:
    return Lazy.of(lowering.with_contiguous_rows(tensor.inputs[0]))


def left_operand(lowering: Lowering, tensor: Tensor) -> Any:
    """The left operand of a product, as the kernel takes it. Windows of one pixel are a matrix where they lie."""
    operation, memory = tensor.operation, lowering.strided(tensor)
    if not isinstance(operation, Unfold):
        return standing_for(Matrix, memory)
    (image, padding), window = tensor.inputs, operation.window
    is_pointwise = window.taps == 1 and window == Window.pointwise(image.shape[1:-1]) and operation.groups == 1
    if is_pointwise and (matrix := memory.reshaped(tensor.shape)):
        return standing_for(Matrix, matrix)
    channels = extents.floor_divide(image.shape[-1], operation.groups)
    joined = window.dilations[-1] == 1 and memory.strides[-2] == channels
    return standing_for(Patches, memory, _axes(window, image), channels, lowering.values[padding], joined)


@lowers(Convolution, when=Convolution.is_depthwise)
def _depthwise(lowering: Lowering, tensor: Tensor, operation: Convolution) -> Lazy:
    x, weights = tensor.inputs
    factors = lowering.contiguous(weights).reshaped((*operation.window.kernel, x.shape[-1]))
    arguments = ((x.shape[0], x.shape[-1]), _axes(operation.window, x), lowering.with_contiguous_rows(x), factors)
    return lowering.defer(tensor, tensor.shape, lambda output: (depthwise, "add", *arguments, output))


@lowers(Pool)
def _pool(lowering: Lowering, tensor: Tensor, operation: Pool) -> Lazy:
    (x,) = tensor.inputs
    arguments = ((x.shape[0], x.shape[-1]), _axes(operation.window, x), lowering.with_contiguous_rows(x), None)
    return lowering.defer(tensor, tensor.shape, lambda output: (depthwise, operation.function, *arguments, output))


@lowers(WinogradConvolution)
def _winograd(lowering: Lowering, tensor: Tensor, operation: WinogradConvolution) -> Lazy:
    x, weights = tensor.inputs
    sizes = x.shape[0], x.shape[-1], tensor.shape[-1]
    operands = lowering.with_contiguous_rows(x), lowering.strided(weights).buffer
    problem = standing_for(Problem, operation.filterings, _axes(operation.window, x), *sizes, *operands)
    tile = lowering.machine.tile(tensor.dtype)
    return lowering.defer(tensor, tensor.shape, lambda output: (winograd, tile, problem, output))
