"""The quantised operators that ONNX Runtime's tools write."""

from regblock.dtypes import DType
from regblock.errors import ModelError, UnsupportedError
from regblock.frontend.operators.microsoft_layers import plus
from regblock.frontend.operators.quantisation import dynamic_quantize_linear, scaled_matmul, single
from regblock.frontend.registry import MICROSOFT, Optional, operator
from regblock.graph import build
from regblock.graph.core import Tensor, make
from regblock.graph.quantised import Dequantize
from regblock.graph.sources import constant


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Optional = None,
    b_zero: Optional = None,
    bias: Optional = None,
) -> Tensor:
    return plus(build.cast(scaled_matmul(a, b, a_scale, b_scale, a_zero, b_zero), a_scale.dtype), bias)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Optional = None, bias: Optional = None
) -> Tensor:
    values, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(values, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Tensor, rows: int, count: int, bits: int) -> Tensor:
    """The first `count` numbers of each row. A byte holds its first number in its lowest bits."""
    if packed.dtype is not DType.uint8:
        raise ModelError(f"packed numbers must be uint8, not {packed.dtype}")
    size = -(-count * bits // 8)
    each = build.reshape(packed, (rows, size, 1))
    parts = [build.apply("and", build.apply("shift_right", each, shift), 2**bits - 1) for shift in range(0, 8, bits)]
    return build.slice_axis(build.reshape(build.concat(parts, 2), (rows, size * len(parts))), 1, 0, count)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Optional = None,
    group_indices: Optional = None,
    bias: Optional = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` allows `a` to be rounded, but never requires it."""
    if bits not in (2, 4, 8) or group_indices is not None:
        raise UnsupportedError("only 2, 4 and 8 bits are supported, without the deprecated input g_idx")
    if block_size < 16 or block_size & (block_size - 1):
        raise ModelError(f"block_size must be a power of two from 16, not {block_size}")
    blocks = -(-K // block_size)
    values = build.reshape(_unpacked(b, N, blocks * block_size, bits), (N, blocks, block_size))
    if zeros is None:
        zero = constant(2 ** (bits - 1), DType.uint8)
    else:
        zero = single(zeros) if zeros.dtype.is_float else _unpacked(zeros, N, blocks, bits)
        zero = build.reshape(zero, (N, blocks, 1))
    weights = make(Dequantize(), values, build.reshape(single(scales), (N, blocks, 1)), zero)
    matrix = build.transpose(build.slice_axis(build.reshape(weights, (N, blocks * block_size)), 1, 0, K), (1, 0))
    return plus(build.cast(build.matmul(single(a), matrix), a.dtype), bias)
