"""Chooses the convolution that reads its pixels in place, where the matrix product would spend too long on patches."""

from regblock.dtypes import DType
from regblock.graph.core import Tensor
from regblock.graph.windows import FEW_CHANNELS, Convolution
from regblock.kernels.direct import Problem, convolve_directly
from regblock.lang.machine import Machine
from regblock.lower.fusion import Lazy
from regblock.lower.lowering import Lowering, lowers
from regblock.lower.plan import standing_for
from regblock.lower.rules.convolution import axes_of
from regblock.shapes import extents

_MOST_FILTERS_BESIDE_MATRIX_UNIT = 4  # in a group; this kernel doesn't use the unit


def _suits(machine: Machine, tensor: Tensor) -> bool:
    assert isinstance(tensor.operation, Convolution)
    filters = extents.nominal(tensor.shape[-1]) // tensor.operation.groups
    return not machine.tile(DType.float32).uses_matrix_unit or filters <= _MOST_FILTERS_BESIDE_MATRIX_UNIT


@lowers(Convolution, when=Convolution.is_direct, suits=_suits)
def _direct(lowering: Lowering, tensor: Tensor, operation: Convolution) -> Lazy:
    """An image of few channels may stay channels-first, as a model's input is."""
    x, weights = tensor.inputs
    *_, channels, filters = extents.static(weights.shape) or ()
    is_planar = channels <= FEW_CHANNELS and lowering.strided(x).strides[-2] == 1
    image = lowering.strided(x) if is_planar else lowering.with_contiguous_rows(x)
    sizes = x.shape[0], operation.groups, channels, filters // operation.groups
    problem = standing_for(Problem, axes_of(operation.window, x), *sizes, image, is_planar, lowering.strided(weights))
    shape = (x.shape[0], extents.product(operation.window.output), filters)
    result = lowering.defer(tensor, shape, lambda output: (convolve_directly, problem, output)).reshaped(tensor.shape)
    assert result is not None
    return result
