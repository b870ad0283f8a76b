"""The operators of ONNX Runtime's QOperator format: each dequantises, does a float operator's work, and quantises."""

from collections.abc import Callable
from functools import partial

from regblock.errors import ModelError, UnsupportedError
from regblock.frontend.operators.activations import leaky_relu
from regblock.frontend.operators.pooling import average_pool
from regblock.frontend.operators.quantisation import (
    dequantize_linear,
    matmul_integer,
    quantize_linear,
    single,
    zero_point,
)
from regblock.frontend.registry import MICROSOFT, Optional, operator
from regblock.frontend.windows import Attribute
from regblock.graph import build
from regblock.graph.core import Tensor


def _binary(
    function: str,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Optional,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Optional,
    scale: Tensor,
    zero: Optional = None,
) -> Tensor:
    result = build.apply(function, dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
    return quantize_linear(result, scale, zero_point(zero, a))


operator("QLinearAdd", domain=MICROSOFT)(partial(_binary, "add"))
operator("QLinearMul", domain=MICROSOFT)(partial(_binary, "multiply"))


def _unary(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Optional,
    scale: Tensor,
    zero: Optional = None,
) -> Tensor:
    return quantize_linear(function(dequantize_linear(x, x_scale, x_zero)), scale, zero_point(zero, x))


operator("QLinearSigmoid", domain=MICROSOFT)(partial(_unary, partial(build.apply, "sigmoid")))


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def quantised_leaky_relu(*inputs: Tensor, alpha: float = 0.01) -> Tensor:
    return _unary(partial(leaky_relu, alpha=alpha), *inputs)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantised_global_average_pool(*inputs: Tensor, channels_last: int = 0) -> Tensor:
    return _unary(lambda x: build.mean(x, range(2 - channels_last, x.rank - channels_last)), *inputs)


@operator("QLinearAveragePool", domain=MICROSOFT)
def quantised_average_pool(
    *inputs: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Attribute = None,
    strides: Attribute = None,
) -> Tensor:
    if channels_last:
        raise UnsupportedError("channels_last is not supported")
    pool = partial(average_pool, auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    return _unary(partial(pool, kernel_shape=kernel_shape, pads=pads, strides=strides), *inputs)


@operator("QLinearConcat", domain=MICROSOFT)
def quantised_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantize_linear(*part) for part in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return build.concat([quantize_linear(part, scale, zero) for part in parts], axis)


@operator("QGemm", domain=MICROSOFT)
def quantised_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Optional,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Optional,
    bias: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The bias is in the units of the integer sums. Without a `scale`, the result is float32."""
    if (a.rank, b.rank) != (2, 2):
        raise ModelError(f"the operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    left, right = (build.transpose(x, (1, 0)) if is_turned else x for x, is_turned in ((a, transA), (b, transB)))
    sums = matmul_integer(left, right, a_zero, b_zero)
    if bias is not None:
        sums = build.add(sums, build.broadcast_to(bias, sums.shape))
    factor = build.multiply(build.multiply(build.reshape(a_scale, ()), alpha), b_scale)
    result = build.multiply(single(sums), build.broadcast_to(factor, sums.shape))
    return result if scale is None else quantize_linear(result, scale, zero_point(zero, a))
