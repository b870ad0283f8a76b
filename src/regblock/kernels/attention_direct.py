"""Attention's two products for so few queries that packing the keys and values would cost more than using them."""

from regblock.kernels.operands import Sink, Strided
from regblock.lang import (
    Index,
    Literal,
    Running,
    Span,
    Variable,
    kernel,
    loop,
    machine,
    minimum,
    multiply_add,
    splat,
    strips,
)

_KEYS_AT_ONCE = 4  # independent sums, to hide the latency of each


@kernel
def direct_scores(rows: Index, depth: Index, count: Index, queries: Strided, keys: Strided, scores: Strided) -> None:
    """Rows of `scores` are written up to a multiple of four keys."""
    dtype = scores.pointer.dtype
    lanes = machine().lanes(dtype)
    with loop(0, rows) as row, loop(0, count, _KEYS_AT_ONCE) as start:
        chosen = [minimum(start + offset, count - 1) for offset in range(_KEYS_AT_ONCE)]
        totals = [Running("add", dtype, lanes) for _ in chosen]
        with strips(depth, lanes) as i:
            query = splat(queries[row, i], i.span)
            for total, key in zip(totals, chosen, strict=True):
                total.partial.set(multiply_add(query, keys[key, i], total.partial.get()))
        for offset, total in enumerate(totals):
            scores[row, start + offset] = total.result()


@kernel
def direct_mix(rows: Index, count: Index, depth: Index, weights: Strided, values: Strided, sink: Sink) -> None:
    dtype = weights.pointer.dtype
    lanes, grouped = machine().lanes(dtype), count // _KEYS_AT_ONCE * _KEYS_AT_ONCE
    with loop(0, rows) as row, strips(depth, lanes) as i:
        totals = [Variable(splat(Literal(0, dtype), Span(lanes))) for _ in range(_KEYS_AT_ONCE)]

        def include(offset: int, key: Index) -> None:
            value = splat(values[key, i], i.span)
            totals[offset].set(multiply_add(weights[row, key], value, totals[offset].get()))

        with loop(0, grouped, _KEYS_AT_ONCE) as start:
            for offset in range(_KEYS_AT_ONCE):
                include(offset, start + offset)
        with loop(grouped, count) as key:
            include(0, key)
        sink.write((row, i), sum((total.get() for total in totals[1:]), totals[0].get()))
