"""Normalisation layers."""

from regblock.frontend.loading import element_type
from regblock.frontend.registry import operator
from regblock.graph import build
from regblock.graph.composites import Normalize
from regblock.graph.core import Tensor, make
from regblock.shapes.extents import product


def normalized(x: Tensor, axis: int, centre: bool, epsilon: float) -> Tensor:
    """Over every axis from `axis` on, without a scale or bias."""
    axis = build.axis_of(axis, x.rank)
    rows = build.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return build.reshape(make(Normalize(centre, epsilon), rows), x.shape)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    result = build.multiply(normalized(x, axis, True, epsilon), build.broadcast_to(scale, x.shape))
    stashed, axes = build.cast(x, element_type(stash_type)), range(build.axis_of(axis, x.rank), x.rank)
    mean = build.mean(stashed, axes)
    deviation = build.subtract(stashed, mean)
    spread = build.apply("square_root", build.add(build.mean(build.multiply(deviation, deviation), axes), epsilon))
    return (
        result if bias is None else build.add(result, build.broadcast_to(bias, x.shape)),
        mean,
        build.divide(1, spread),
    )
