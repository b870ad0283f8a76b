"""Activation functions."""

from regblock.frontend.registry import operator
from regblock.graph import build
from regblock.graph.composites import Softmax
from regblock.graph.core import Tensor, make
from regblock.shapes.extents import product


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return build.maximum(x, 0)


@operator("Gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    return build.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@operator("Softmax")
def softmax(x: Tensor, axis: int, opset: int) -> Tensor:
    """Before opset 13, it spans every axis from `axis` on."""
    axis = build.axis_of(axis, x.rank)
    if opset < 13:
        return build.reshape(make(Softmax(), build.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)
    return build.move_axis(make(Softmax(), build.move_axis(x, axis, -1)), -1, axis)
