"""The norms, activations and products that ONNX Runtime's optimiser fuses."""

from regblock.dtypes import DType
from regblock.frontend.operators.normalization import normalized
from regblock.frontend.registry import MICROSOFT, Optional, operator
from regblock.graph import build
from regblock.graph.core import Tensor


def plus(x: Tensor, bias: Optional) -> Tensor:
    return x if bias is None else build.add(x, build.broadcast_to(bias, x.shape))


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Rows of a matrix."""
    rows = build.unsqueeze(build.checked_index(indices, table.shape[0]), indices.rank)
    return build.gather(table, (rows, build.iota(table.shape[1:], 0)))


def _scaled_norm(x: Tensor, centre: bool, epsilon: float, scale: Tensor, bias: Optional, axis: int = -1) -> Tensor:
    normal = build.cast(normalized(x, axis, centre, epsilon), scale.dtype)
    return plus(build.multiply(normal, build.broadcast_to(scale, x.shape)), bias)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _scaled_norm(x, False, epsilon, scale, None, axis)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Optional = None, bias: Optional = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, None, Tensor]:
    total = plus(plus(x, bias), skip)
    return _scaled_norm(total, True, epsilon, gamma, beta), None, None, total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Optional = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, None, Tensor]:
    total = plus(plus(x, bias), skip)
    return _scaled_norm(total, False, epsilon, gamma, None), None, None, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Optional,
    words: Tensor,
    positions: Tensor,
    segments: Optional,
    gamma: Tensor,
    beta: Tensor,
    mask: Optional = None,
    position_ids: Optional = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second output is each sequence's number of real tokens."""
    total = plus(look_up(words, ids), look_up(positions, position_ids or build.iota(ids.shape, 1)))
    if segments is not None and segment_ids is not None:
        total = plus(total, look_up(segments, segment_ids))
    real = build.full(ids.shape, 0, DType.int32) if mask is None else build.cast(build.equal(mask, 1), DType.int32)
    lengths = build.reshape(build.reduce_axes("add", real, [1]), ids.shape[:1])
    return _scaled_norm(total, True, epsilon, gamma, beta), lengths, total


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Optional = None) -> Tensor:
    return build.apply("gelu", plus(x, bias))


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Optional = None) -> Tensor:
    return build.apply("gelu_tanh", plus(x, bias))


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return build.multiply(x, build.apply("sigmoid", build.multiply(x, alpha)))


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_comes_second: int, is_transposed: int) -> Tensor:
        x = build.move_axis(x, 0, -2) if batch_comes_second else x
        return build.move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    return build.multiply(build.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)), alpha)
