"""Recognises attention: two matrix products round a softmax, with any scaling and masking between them."""

from dataclasses import dataclass

from regblock.graph import build
from regblock.graph.arithmetic import Contract
from regblock.graph.composites import Attention, Softmax
from regblock.graph.core import Tensor, make
from regblock.graph.movement import Reshape, View
from regblock.graph.rewrite import arguments, either_order, number, unscaled
from regblock.graph.sources import Iota, constant

# Adding a number this low absorbs any score, so it acts as replacing the score does.
_ABSORBING = -1e30
_MOST_MASKS = 4


@dataclass(frozen=True)
class _Logits:
    """`scale * product + bias`."""

    product: Tensor
    scale: float
    bias: Tensor | None


def attention(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.operation, Contract):
        return None
    weights, values = tensor.inputs
    softmax = _without_nan_guard(weights)
    if not isinstance(softmax.operation, Softmax) or (logits := _logits(softmax.inputs[0], _MOST_MASKS)) is None:
        return None
    (queries, query_scale), (keys, key_scale) = map(_unscaled_through_view, logits.product.inputs)
    operation = Attention(logits.scale * query_scale * key_scale, zero_nan=softmax is not weights)
    bias = () if logits.bias is None else (logits.bias,)
    return make(operation, queries, build.move_axis(keys, -1, -2), values, *bias)


def tidy(tensor: Tensor) -> Tensor | None:
    """Takes attention's operands from before they were repeated: the bias, and the keys and values of grouped heads."""
    if not isinstance(tensor.operation, Attention):
        return None
    queries, keys, values, *given = tensor.inputs
    bias = [_unrepeated(each) for each in given]
    grouped = [_grouped(each) for each in (keys, values)]
    if not (grouped[0] and grouped[1]) or grouped[0].shape[:3] != grouped[1].shape[:3]:
        return make(tensor.operation, queries, keys, values, *bias)
    heads = grouped[0].shape[1:3]
    split = [
        build.reshape(each, (each.shape[0], *((1, 1) if each.shape[1] == 1 else heads), *each.shape[2:]))
        for each in (queries, *bias)
    ]
    return build.reshape(make(tensor.operation, split[0], grouped[0], grouped[1], *split[1:]), tensor.shape)


def position_is_nonnegative(tensor: Tensor) -> Tensor | None:
    """Exporters spell "every query" as `position >= 0`, which makes a mask of keys look like one of queries too."""
    match arguments(tensor, "less_equal"):
        case (zero, position) if number(zero) == 0:
            source = position.inputs[0] if isinstance(position.operation, View) else position
            return build.full(tensor.shape, True, tensor.dtype) if isinstance(source.operation, Iota) else None
    return None


def _unrepeated(tensor: Tensor) -> Tensor:
    view = tensor.operation
    if not isinstance(view, View):
        return tensor
    shape = tuple(
        1 if all(s == 0 for s in step) else extent for extent, step in zip(view.shape, view.steps, strict=True)
    )
    return make(View(shape, view.start, view.steps), *tensor.inputs)


def _grouped(tensor: Tensor) -> Tensor | None:
    """The (batch, group, head, key, depth) view, in which heads repeat, that was reshaped to make `tensor`."""
    if not isinstance(tensor.operation, Reshape) or tensor.rank != 4:
        return None
    (source,) = tensor.inputs
    is_merged = source.rank == 5 and (source.shape[0], *source.shape[3:]) == (tensor.shape[0], *tensor.shape[2:])
    return source if is_merged and source.shape[2] != 1 and _unrepeated(source).shape[2] == 1 else None


def _without_nan_guard(weights: Tensor) -> Tensor:
    match arguments(weights, "select"):
        case (condition, zero, source) if arguments(condition, "is_nan") == (source,) and number(zero) == 0:
            return source
    return weights


def _unscaled_through_view(tensor: Tensor) -> tuple[Tensor, float]:
    if isinstance(tensor.operation, View):
        source, scale = unscaled(tensor.inputs[0])
        return make(tensor.operation, source), scale
    return unscaled(tensor)


def _logits(tensor: Tensor, masks: int) -> _Logits | None:
    tensor, scale = unscaled(tensor)
    if isinstance(tensor.operation, Contract):
        return _Logits(tensor, scale, None)
    if not masks:
        return None
    for scores, mask in either_order(tensor, "add"):
        if inner := _logits(scores, masks - 1):
            bias = mask if inner.bias is None else build.add(inner.bias, mask)
            return _Logits(inner.product, inner.scale * scale, build.multiply(bias, scale))
    if choice := arguments(tensor, "select"):
        for kept in (1, 2):
            fill = number(choice[3 - kept])
            if scale == 1 and fill is not None and fill <= _ABSORBING and (inner := _logits(choice[kept], masks - 1)):
                sides = [inner.bias or constant(0, tensor.dtype), choice[3 - kept]]
                return _Logits(inner.product, inner.scale, build.select(choice[0], *sides[:: 1 if kept == 1 else -1]))
    return None
