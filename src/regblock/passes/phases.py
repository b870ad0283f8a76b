"""The phase of a spectrum, as exporters write it."""

from regblock.graph import build
from regblock.graph.algebra import Fourier
from regblock.graph.core import Tensor
from regblock.graph.movement import Reshape, View
from regblock.graph.rewrite import arguments


def _is_spectrum(tensor: Tensor) -> bool:
    while isinstance(tensor.operation, View | Reshape):
        tensor = tensor.inputs[0]
    return isinstance(tensor.operation, Fourier)


def phase_of_empty_bin(tensor: Tensor) -> Tensor | None:
    """ONNX has no atan2, so a phase becomes `atan(imaginary / real)`, which is NaN where both are zero.

    Such models work on engines whose transforms leave rounding noise in a bin that should be empty. Ours can cancel
    exactly. Any angle is within rounding of the answer there, so it gets atan2's, which is 0.
    """
    for quotient in arguments(tensor, "atan"):
        if (parts := arguments(quotient, "divide")) and all(map(_is_spectrum, parts)):
            return build.select(build.apply("and", *(build.equal(part, 0) for part in parts)), 0, tensor)
    return None
