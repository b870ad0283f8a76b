"""`softmax(scale * Q K^T + bias) V`, a few queries at a time, so that the scores never leave the cache.

A task packs one head's keys and values once. Scratch memory is linear in the number of keys. Keys past the last one
that the bias leaves visible are skipped, which covers padding on the right and causal masks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from regblock.kernels.block import Sums, stage_left, sums_size, sweep
from regblock.kernels.operands import Sink, Strided, stored_in
from regblock.kernels.pack import Panels, pack_right
from regblock.kernels.partition import positions, share, size_of, task_count
from regblock.kernels.softmax import exponentiate_row
from regblock.lang import (
    Index,
    Literal,
    Pointer,
    Ramp,
    Running,
    Tile,
    Value,
    ceiling_divide,
    dynamic,
    equal,
    forever,
    index_variable,
    is_nan,
    kernel,
    leave_loop,
    loop,
    machine,
    maximum,
    minimum,
    multiply_add,
    negation,
    parallel,
    round_up,
    select,
    shared_kernel,
    splat,
    strips,
    when,
)
from regblock.trees import Static

# A key whose bias is below the first has a weight of exactly 0 beside one whose bias is above the second.
_HIDDEN, _VISIBLE = -1e30, -1e20
_QUERY_TILES = 4


@dataclass(frozen=True)
class Settings(Static):
    """With `zero_nan`, a query whose weights would be NaN, as when every key is masked by -inf, gives zeros."""

    tile: Tile
    scale: float
    zero_nan: bool


@dataclass(frozen=True)
class Sizes:
    batch: tuple[Index, ...]
    queries: Index
    keys: Index
    depth: Index
    value_depth: Index


@dataclass(frozen=True)
class Inputs:
    """Strides are for (*batch, query or key, depth), and the bias's for (*batch, query, key)."""

    queries: Strided
    keys: Strided
    values: Strided
    bias: Strided | None


@dataclass(frozen=True)
class _ScaledRows:
    """Divides by each row's total only after the product with V, where there are fewer numbers."""

    scales: Pointer
    sink: Sink

    @property
    def is_light(self) -> bool:
        return self.sink.is_light

    def at(self, position: Sequence[Index], keep: int) -> Self:
        return replace(self, scales=self.scales + position[0], sink=self.sink.at(position, keep))

    def write(self, position: tuple[Index, ...], value: Value) -> None:
        self.sink.write(position, value * self.scales[position[0]])


def _scratch_sizes(tile: Tile, sizes: Sizes) -> list[Index]:
    """Elements for the packed keys, the packed values, the weights, a staged left operand, the sums and the scales."""
    rows, keys = _QUERY_TILES * tile.rows, round_up(sizes.keys, tile.panel_width)
    parts = (
        sizes.depth * keys,
        sizes.keys * round_up(sizes.value_depth, tile.panel_width),
        rows * keys,
        rows * maximum(sizes.depth, sizes.keys),
        sums_size(tile, 1, maximum(sizes.keys, sizes.value_depth)),
        rows,
    )
    return [round_up(part, 64) for part in parts]


@kernel
def attention(settings: Settings, sizes: Sizes, inputs: Inputs, sink: Sink) -> None:
    """`sink` spans (*batch, query, value depth)."""
    tile, heads = settings.tile, size_of(sizes.batch)
    blocks = (*sizes.batch, ceiling_divide(sizes.queries, _QUERY_TILES * tile.rows))
    work = heads * sizes.queries * sizes.keys * ((sizes.depth + sizes.value_depth) // 8 + 8)
    tasks = task_count(work, size_of(blocks))
    scratch = sum(_scratch_sizes(tile, sizes)) * tile.instruction.dtype.size
    parallel(tasks, scratch, _attend, tasks, blocks, settings, sizes, inputs, sink)


def _attend(
    task: Value,
    scratch: Pointer,
    tasks: Index,
    blocks: tuple[Index, ...],
    settings: Settings,
    sizes: Sizes,
    inputs: Inputs,
    sink: Sink,
) -> None:
    tile = settings.tile
    lengths = _scratch_sizes(tile, sizes)
    parts = [scratch.cast(tile.instruction.dtype) + sum(lengths[:part]) for part in range(len(lengths))]
    packed_keys, packed_values, weights_memory, left_memory, sums_memory, scales = parts
    width = tile.panel_width
    keys, values = Panels(packed_keys, sizes.depth * width, width), Panels(packed_values, sizes.keys * width, width)
    sums = Sums(Strided(sums_memory, (round_up(maximum(sizes.keys, sizes.value_depth), width), 1)))
    started, visible = index_variable(0), index_variable(sizes.keys)
    with positions(blocks, *share(task, tasks, size_of(blocks))) as (*head, block):
        query = block * (_QUERY_TILES * tile.rows)
        rows = minimum(sizes.queries - query, _QUERY_TILES * tile.rows)
        new_head = equal(block, 0) | equal(started.get(), 0)
        with when(new_head):
            pack_right(tile, sizes.depth, sizes.keys, inputs.keys.at((*head, 0, 0), 2).transposed, packed_keys)
            pack_right(tile, sizes.keys, sizes.value_depth, inputs.values.at((*head, 0, 0), 2), packed_values)
            started.set(1)
        bias = inputs.bias and inputs.bias.at((*head, query, 0), 2)
        if bias is not None:
            same_rows = equal(bias.strides[0], 0)
            with when(new_head | negation(same_rows)):
                visible.set(_visible_keys(bias, select(same_rows, 1, rows), sizes.keys))
        count = visible.get()
        padded_count = round_up(count, width)
        weights = Strided(weights_memory, (padded_count, 1))
        left = stage_left(tile, rows, sizes.depth, inputs.queries.at((*head, query, 0), 2), left_memory)
        sweep(tile, (rows, sizes.depth, padded_count), left, keys, sums, stored_in(weights))
        _weigh(settings, rows, count, weights, bias, scales)
        left = stage_left(tile, rows, count, weights, left_memory)
        output = _ScaledRows(scales, sink.at((*head, query, 0), 2))
        sweep(tile, (rows, count, sizes.value_depth), left, values, sums, output)


def _visible_keys(bias: Strided, rows: Index, keys: Index) -> Value:
    """How many leading keys the rows need. From the last row up, since a causal mask shows that one the most."""
    dtype = bias.pointer.dtype.arithmetic
    lanes, needed = machine().lanes(dtype), index_variable(0)
    with loop(0, rows) as from_last:
        row = rows - 1 - from_last
        end = index_variable(keys)

        def any_above(start: Index, count: Index, limit: float) -> Value:
            found = Running("maximum", dtype, lanes)
            with strips(count, lanes) as key:
                found.include(splat(select(bias[row, key + start] <= limit, Literal(0, dtype), 1), key.span))
            return found.result() > 0

        with when(any_above(needed.get(), keys - needed.get(), _HIDDEN)), forever():
            with when(~(bias[row, end.get() - 1] <= _HIDDEN)):
                needed.set(end.get())
                leave_loop()
            end.set(end.get() - 1)
        with when((needed.get() < keys) & ~any_above(0, needed.get(), _VISIBLE)):
            needed.set(keys)
    return needed.get()


@shared_kernel
def _weigh(
    settings: Settings, rows: Index, count: Index, weights: Strided, bias: Strided | None, scales: Pointer
) -> None:
    """Turn scores into unnormalised weights in place, and store one over each row's total."""
    with loop(0, rows) as row:
        scores = weights.at((row, 0), 1).pointer

        def logit(key: Ramp) -> Value:
            if bias is None:
                return scores[key] * settings.scale
            return multiply_add(scores[key], settings.scale, bias[row, key])

        total = exponentiate_row(logit, scores, count)
        scales[row] = select(dynamic(count) > 0, 1.0 / total, 0.0)
        with when(is_nan(total) & settings.zero_nan):
            scales[row] = 0.0
            with strips(count, machine().lanes(scores.dtype)) as key:
                scores[key] = 0.0
