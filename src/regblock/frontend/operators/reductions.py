"""Reductions."""

from collections.abc import Callable, Sequence
from functools import partial

from regblock.dtypes import DType
from regblock.frontend.registry import Integers, numbers_of, operator
from regblock.graph import build
from regblock.graph.core import Tensor

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _length(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = build.cast(x, x.dtype.arithmetic if x.dtype.is_float else DType.float64)
    return build.cast(build.apply("square_root", build.reduce_axes("add", build.multiply(wide, wide), axes)), x.dtype)


# Each keeps the reduced axes.
_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(build.reduce_axes, "add"),
    "ReduceProd": partial(build.reduce_axes, "multiply"),
    "ReduceMin": partial(build.reduce_axes, "minimum"),
    "ReduceMax": partial(build.reduce_axes, "maximum"),
    "ReduceMean": build.mean,
    "ReduceL2": _length,
}


def _reduce(
    reduction: Reduction, x: Tensor, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    named = [] if axes is None or (isinstance(axes, Tensor) and axes.size == 0) else numbers_of(axes)
    chosen = build.axes_of(named if named or noop_with_empty_axes else range(x.rank), x.rank)
    result = reduction(x, chosen)
    return result if keepdims else build.reshape(result, [e for axis, e in enumerate(x.shape) if axis not in chosen])


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _reduction))
