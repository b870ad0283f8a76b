"""Recognises layer norm and RMS norm over the last axis, spelled out in means and square roots."""

from regblock.decisions import declined
from regblock.graph.arithmetic import Reduce
from regblock.graph.composites import Normalize
from regblock.graph.core import Tensor, make
from regblock.graph.rewrite import arguments, either_order, is_close, number, repeated_along_last_axis, unscaled


def normalize(tensor: Tensor) -> Tensor | None:
    """`x / sqrt(mean(x * x) + epsilon)`, where `x` may be another tensor less its mean."""
    for x, deviation in _quotients(tensor) if tensor.dtype.is_float else ():
        for root in arguments(deviation, "square_root"):
            for variance, epsilon in either_order(root, "add"):
                squares, value = _mean_of(variance), number(epsilon)
                if squares is not None and value is not None and arguments(squares, "multiply") == (x, x):
                    source = _uncentred(x)
                    return make(Normalize(source is not None, value), source or x)
                if value is not None and isinstance(unscaled(variance)[0].operation, Reduce):
                    declined("norm", tensor.origin, "the divisor is not the root mean square of the same last axis")
    return None


def _quotients(tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The ways to read `tensor` as one tensor divided by another that has one value for each row."""
    found = []
    if (pair := arguments(tensor, "divide")) and (divisor := repeated_along_last_axis(pair[1])):
        found.append((pair[0], divisor))
    for x, factor in either_order(tensor, "multiply"):
        if (row := repeated_along_last_axis(factor)) and (pair := arguments(row, "divide")) and number(pair[0]) == 1:
            found.append((x, pair[1]))
    return found


def _mean_of(tensor: Tensor) -> Tensor | None:
    total, scale = unscaled(tensor)
    if total.operation != Reduce("add", (total.rank - 1,)):
        return None
    count = total.inputs[0].shape[-1]
    return total.inputs[0] if isinstance(count, int) and is_close(scale * count, 1) else None


def _uncentred(tensor: Tensor) -> Tensor | None:
    pair = arguments(tensor, "subtract")
    mean = repeated_along_last_axis(pair[1]) if pair else None
    return pair[0] if mean is not None and _mean_of(mean) is pair[0] else None
