"""ONNX Runtime's attention operators and rotary embedding, with the meaning that its CPU kernels give them."""

import math
from collections.abc import Sequence

import numpy as np

from regblock.dtypes import DType
from regblock.errors import ModelError, UnsupportedError
from regblock.frontend.operators.microsoft_layers import look_up, plus
from regblock.frontend.registry import MICROSOFT, Optional, extents_of, operator
from regblock.graph import build
from regblock.graph.composites import Attention
from regblock.graph.core import Tensor, constraints, make
from regblock.shapes import extents
from regblock.shapes.polynomial import Extent

_LOWEST = float(np.finfo(np.float32).min)


def _refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise UnsupportedError(f"{', '.join(used)} is not supported")


def _heads(x: Tensor, count: int) -> Tensor:
    """(batch, position, width) as (batch, head, position, depth)."""
    batch, length, width = x.shape
    return build.move_axis(build.reshape(x, (batch, length, count, extents.floor_divide(width, count))), 2, 1)


def _joined(x: Tensor) -> Tensor:
    return build.reshape(build.move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Optional, scale: float) -> Tensor:
    """On (batch, head, position, depth), in float32. There may be fewer heads of keys and values."""
    (batch, heads, length, depth), groups, count = queries.shape, keys.shape[1], keys.shape[2]
    if not isinstance(depth, int) and not scale:
        raise UnsupportedError("the depth of a head must be fixed, or a scale given")
    grouped = (batch, groups, extents.floor_divide(heads, groups))
    operands = [build.conform(queries, (batch, heads, length, depth), "the queries")]
    for x, width, name in ((keys, depth, "the keys"), (values, values.shape[3], "the values")):
        shared = build.unsqueeze(build.cast(build.conform(x, (batch, groups, count, width), name), DType.float32), 2)
        operands.append(
            build.reshape(build.broadcast_to(shared, (*grouped, count, width)), (batch, heads, count, width))
        )
    operands[0] = build.cast(queries, DType.float32)
    operands += [] if bias is None else [build.broadcast_to(bias, (batch, heads, length, count))]
    scale = scale or 1 / math.sqrt(extents.nominal(depth))
    return build.cast(_joined(make(Attention(scale), *operands)), queries.dtype)


def _position(length: Extent, axis: int) -> Tensor:
    return build.iota(build.with_extent((1,) * 4, axis, length), axis)


def _per_sequence(numbers: Tensor) -> Tensor:
    return build.reshape(build.cast(numbers, DType.int64), (numbers.size, 1, 1, 1))


def _bias(queries: Tensor, keys: Tensor, mask: Optional, added: Optional, fill: float, is_causal: int) -> Optional:
    """A mask of one axis holds each sequence's end, and then perhaps each one's start. Others are 1 at real keys."""
    batch, length, count = queries.shape[0], queries.shape[2], keys.shape[2]
    key, bias = _position(count, 3), None
    if mask is not None:
        if mask.rank == 1:
            bounds = build.reshape(mask, (extents.floor_divide(mask.size, batch), batch))
            parts = bounds.shape[0]
            constraints().require(extents.less(0, parts) * extents.less(parts, 3), "the mask has {} numbers", mask.size)
            ends, starts = (_per_sequence(build.index_axis(bounds, 0, index)) for index in (0, -1))
            shown = build.apply("and", build.less(key, ends), build.less_equal(build.multiply(starts, parts - 1), key))
        else:
            _refuse(**{"a mask of four axes": mask.rank > 3})
            shown = build.unsqueeze(build.less(0, mask), *range(1, 5 - mask.rank))
        bias = build.select(shown, build.as_tensor(0, DType.float32), fill)
    if is_causal:
        is_past = build.less_equal(key, build.add(_position(length, 2), count - length))
        bias = build.select(is_past, bias or build.as_tensor(0, DType.float32), _LOWEST)
    if added is None:
        return bias
    return build.cast(added, DType.float32) if bias is None else build.add(bias, build.cast(added, DType.float32))


def _split(x: Tensor, widths: Sequence[Extent]) -> list[Tensor]:
    constraints().require_equal(sum(widths), x.shape[-1], "the projections need {} columns, but there are {}")
    if any(extents.less(width, 0) == 1 for width in widths):
        raise ModelError(f"the projections can't have the widths {list(widths)}")
    return [build.slice_axis(x, x.rank - 1, sum(widths[:part]), width) for part, width in enumerate(widths)]


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Optional = None,
    mask: Optional = None,
    past: Optional = None,
    attention_bias: Optional = None,
    past_length: Optional = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor, Optional]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    third = extents.floor_divide(weights.shape[1], 3)
    widths: Sequence[Extent] = qkv_hidden_sizes or (third, third, third)
    biases = [None] * 3 if bias is None else _split(bias, widths)
    pairs = zip(_split(weights, widths), biases, strict=True)
    queries, keys, values = (_heads(plus(build.matmul(x, matrix), shift), num_heads) for matrix, shift in pairs)
    if past is not None:
        keys, values = (build.concat([build.index_axis(past, 0, i), new], 2) for i, new in enumerate((keys, values)))
    added = _bias(queries, keys, mask, attention_bias, mask_filter_value, unidirectional)
    present = (
        build.concat([build.unsqueeze(keys, 0), build.unsqueeze(values, 0)], 0) if widths[1] == widths[2] else None
    )
    return _attend(queries, keys, values, added, scale), present


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Optional = None,
    value: Optional = None,
    bias: Optional = None,
    mask: Optional = None,
    attention_bias: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    past_length: Optional = None,
    cache_indirection: Optional = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values of four axes are already split into heads, and take no bias."""
    if key is None or value is None:
        raise UnsupportedError("packed keys or values are not supported")
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    width = query.shape[2]
    biases = [None] * 3 if bias is None else _split(bias, (width, width, bias.shape[0] - 2 * width))
    pairs = zip((query, key, value), biases, strict=True)
    queries, keys, values = (x if x.rank == 4 else _heads(plus(x, shift), num_heads) for x, shift in pairs)
    if past_key is not None and past_value is not None:
        keys, values = build.concat([past_key, keys], 2), build.concat([past_value, values], 2)
    added = _bias(queries, keys, mask, attention_bias, mask_filter_value, unidirectional)
    return _attend(queries, keys, values, added, scale), keys, values


def _rotated(
    x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int, width: Extent = 0
) -> Tensor:
    """`x` is (batch, head, position, depth), and `positions` broadcasts to (batch, position)."""
    half = cosines.shape[1] if width == 0 else extents.floor_divide(width, 2)
    for room in (x.shape[3], 2 * cosines.shape[1], 2 * sines.shape[1]):
        constraints().require(extents.at_most(2 * half, room), "{} values can't be rotated with {}", 2 * half, room)
    cosine, sine = (
        build.slice_axis(build.unsqueeze(look_up(each, positions), 1), 3, 0, half) for each in (cosines, sines)
    )
    a, b = (build.slice_axis(x, 3, start, half, 1 + interleaved) for start in (0, 1 if interleaved else half))
    real = build.subtract(build.multiply(a, cosine), build.multiply(b, sine))
    parts = [real, build.add(build.multiply(b, cosine), build.multiply(a, sine))]
    if interleaved:
        parts = [build.reshape(build.concat([build.unsqueeze(part, 4) for part in parts], 4), (*x.shape[:3], 2 * half))]
    return build.concat([*parts, build.slice_axis(x, 3, 2 * half, x.shape[3] - 2 * half)], 3)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """A single position is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if x.rank == 3:
        heads = _heads(x, num_heads or extents.nominal(extents.floor_divide(x.shape[2], 2 * cosines.shape[1])))
    else:
        heads = x
    if positions.rank < 2:
        positions = build.add(build.reshape(positions, ()), build.iota((1, heads.shape[2]), 1))
    result = _rotated(heads, positions, cosines, sines, int(interleaved != 0), rotary_embedding_dim)
    return _joined(result) if x.rank == 3 else result


def _cache(past: Optional, new: Tensor, starts: Tensor, length: Extent) -> Tensor:
    """Each sequence's past up to its start, then its new rows, then zeros, to `length` rows in all."""

    def rows(first: Extent, count: Extent, old: Optional) -> Tensor:
        index = build.subtract(build.add(_position(count, 2), first), starts)
        nearest = build.clamp(index, 0, new.shape[2] - 1)
        taken = build.gather(new, [nearest if axis == 2 else build.iota(new.shape, axis) for axis in range(4)])
        fresh = build.select(build.equal(index, nearest), taken, 0)
        return fresh if old is None else build.select(build.less(index, 0), old, fresh)

    if past is None:
        return rows(0, length, None)
    past = build.conform(past, build.with_extent(new.shape, 2, past.shape[2]), "the cache")
    return build.concat([rows(0, past.shape[2], past), rows(past.shape[2], length - past.shape[2], None)], 2)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Optional,
    value: Optional,
    past_key: Optional,
    past_value: Optional,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Optional = None,
    sines: Optional = None,
    positions: Optional = None,
    attention_bias: Optional = None,
    *others: Optional,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    causal: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's cache holds its own tokens from the start, and may be longer than any of them needs."""
    _refuse(softcap=softcap, smooth_softmax=smooth_softmax == 1, **{"an input after attention_bias": others})
    if key is None or value is None:
        depth = extents.floor_divide(query.shape[2], num_heads + 2 * kv_num_heads)
        query, key, value = _split(query, [depth * heads for heads in (num_heads, kv_num_heads, kv_num_heads)])
    queries, keys, values = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    (total,), (batch, length, _) = extents_of(total_length, (1, extents.LARGEST_EXTENT)), query.shape
    constraints().require(extents.less(0, length), "there are no new tokens")
    count = total if past_key is None else extents.maximum(total, past_key.shape[2])
    last = _per_sequence(build.checked_index(build.reshape(last_positions, (batch,)), count))
    starts = build.multiply(build.maximum(build.subtract(last, length - 1), 0), 1 - extents.equal(length, total))
    place, key_place = build.add(starts, _position(length, 2)), _position(count, 3)
    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        rotation = (positions or build.reshape(place, (batch, length)), cosines, sines, int(rotary_interleaved != 0))
        queries, keys = _rotated(queries, *rotation), _rotated(keys, *rotation)
    keys, values = _cache(past_key, keys, starts, count), _cache(past_value, values, starts, count)
    shown = build.less_equal(key_place, build.minimum(place, last) if causal else last)
    if local_window_size >= 0:
        shown = build.apply("and", shown, build.less(build.subtract(place, local_window_size), key_place))
    added = build.as_tensor(0, DType.float32) if attention_bias is None else build.cast(attention_bias, DType.float32)
    return _attend(queries, keys, values, build.select(shown, added, _LOWEST), scale), keys, values
