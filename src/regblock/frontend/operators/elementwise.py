"""Arithmetic, comparisons and casts."""

from functools import partial, reduce

from regblock.dtypes import DType
from regblock.frontend.loading import element_type
from regblock.frontend.registry import operator
from regblock.graph import build
from regblock.graph.core import Tensor

_DIRECT = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Neg": "negate",
    "Abs": "absolute",
    "Floor": "floor",
    "Round": "round",
    "Sqrt": "square_root",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Equal": "equal",
    "IsNaN": "is_nan",
    "Where": "select",
}
_DIRECT |= {
    name: name.lower() for name in ("Exp", "Log", "Erf", "Tanh", "Sigmoid", "Sin", "Cos", "And", "Or", "Xor", "Not")
}

for _name, _function in _DIRECT.items():
    operator(_name)(partial(build.apply, _function))


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return build.less(b, a)


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return build.less_equal(b, a)


@operator("Min")
def minimum(*operands: Tensor) -> Tensor:
    return reduce(build.minimum, operands)


@operator("Max")
def maximum(*operands: Tensor) -> Tensor:
    return reduce(build.maximum, operands)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return build.divide(1, x)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    working = DType.float64 if base.dtype.is_integer and exponent.dtype.is_float else base.dtype.arithmetic
    return build.cast(build.apply("power", build.cast(base, working), build.cast(exponent, working)), base.dtype)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else build.maximum(x, min)
    return x if max is None else build.minimum(x, max)


@operator("Cast")
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes only concern 8-bit floats."""
    return build.cast(x, element_type(to))
