"""The innermost level of a matrix product: tiles of accumulators, held in registers across K."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from regblock.dtypes import DType
from regblock.kernels.operands import Sink, Strided, stored_in
from regblock.kernels.pack import Panels
from regblock.kernels.partition import in_long_strips
from regblock.lang import (
    Condition,
    Index,
    Pointer,
    Tile,
    Value,
    Variable,
    ceiling_divide,
    keep_order,
    kernel,
    lane_count,
    leave_kernel,
    loop,
    machine,
    prefetch,
    scaled,
    shared_kernel,
    when,
    whole,
)
from regblock.lang.budget import EpilogueCost, epilogue_cost

_STREAM_DISTANCE = 1024  # bytes


def prefetches_per_iteration(tile: Tile) -> int:
    return -(-tile.unroll // 2)


def prefetch_stream(pointer: Pointer, count: Index) -> None:
    """For a loop that reads `count` elements an iteration. Unpacking them leaves too few loads in flight otherwise."""
    if isinstance(count, int) and machine().tile(DType.float32).prefetch:
        for offset in range(0, count * pointer.dtype.size, 64):
            prefetch(pointer.cast(DType.uint8) + (_STREAM_DISTANCE + offset))


@dataclass(frozen=True)
class TileOperands:
    """What one tile multiplies. `left` is (row, k); if the tile packs it, its strides are (1, rows of a whole tile).

    Each iteration of the K loop prefetches from `ahead`, which advances by `ahead_step` elements for each prefetch.
    """

    depth: Index
    left: Strided
    right: Panels
    ahead: Pointer
    ahead_step: Index


def tile_sums(tile: Tile, operands: TileOperands) -> Iterator[tuple[int, Value, Value]]:
    """Trace the K loop, then yield each vector of sums with its row and its columns."""
    instruction, depth = tile.instruction, operands.depth
    width = lane_count(instruction.lanes)
    accumulators = [
        [instruction.accumulator() for _ in range(tile.panels * tile.vectors)]
        for _ in range(tile.rows // instruction.rows)
    ]
    left, right = operands.left, operands.right
    ahead = Variable(operands.ahead)

    def load(k: Index) -> tuple[Iterable[Value], Iterable[Value]]:
        """Operands are loaded as they are used, unless the tile wants them early."""
        lefts = instruction.load_left([left.at((row, k), 0).pointer for row in range(tile.rows)])
        panels = (right.at(k, panel).pointer for panel in range(tile.panels))
        rights = (vector for panel in panels for vector in instruction.load_right(panel, tile.vectors))
        return list(lefts) if "left" in tile.early else lefts, list(rights) if "right" in tile.early else rights

    def step(lefts: Iterable[Value], rights: Iterable[Value]) -> None:
        if len(accumulators) > 1:
            rights = list(rights)
        for row, a in zip(accumulators, lefts, strict=True):
            for accumulator, b in zip(row, rights, strict=True):
                instruction.accumulate(accumulator, a, b)
        keep_order()

    unrolled = depth // tile.unroll * tile.unroll
    with loop(0, unrolled, tile.unroll) as k:
        waiting = []
        for offset in range(tile.unroll):
            waiting.append(load(k + offset))
            if len(waiting) > bool(tile.early):
                step(*waiting.pop(0))
        for loaded in waiting:
            step(*loaded)
        for _ in range(prefetches_per_iteration(tile) * tile.prefetch):
            prefetch(ahead.get())
            ahead.set(ahead.get() + operands.ahead_step)
        if tile.panels > 1 and right.pointer.dtype is not instruction.dtype:
            for panel in range(tile.panels):
                prefetch_stream(right.at(k, panel).pointer, tile.unroll * tile.panel_width)
    if tile.unroll > 1:
        with loop(unrolled, depth) as k:
            step(*load(k))
    for block, row in enumerate(accumulators):
        for vector, accumulator in enumerate(row):
            for offset, sums in enumerate(instruction.extract(accumulator)):
                yield block * instruction.rows + offset, whole(instruction.lanes) + scaled(vector, width), sums


def _multiply_tile(tile: Tile, operands: TileOperands, earlier: Strided, resume: Condition, sink: Sink) -> None:
    """The sink is traced in while the sums are in registers. To `resume` is to add those of `earlier` K blocks."""
    results = [(row, columns, Variable(value)) for row, columns, value in tile_sums(tile, operands)]
    with when(resume):
        for row, columns, total in results:
            total.set(total.get() + earlier[row, columns])
    for row, columns, total in results:
        sink.write((row, columns), total.get())


# Whole tiles are specialised on their product's strides, which then become part of each load's address.
whole_tile = kernel(_multiply_tile)
_shared_tile = shared_kernel(_multiply_tile)


@shared_kernel
def edge_tile(
    tile: Tile, rows: Index, columns: Index, operands: TileOperands, sums: Strided, resume: Condition
) -> None:
    """Store the sums of a tile that has fewer `rows` or `columns` than a whole one, or add them to those stored.

    Columns may be written up to the end of the last panel, and rows up to a multiple of what one load covers.
    """
    unit = tile.instruction.left_rows

    def multiply(part: Tile, operands: TileOperands, sums: Strided) -> None:
        _shared_tile(part, operands, sums, resume, stored_in(sums))

    if tile.panels > 1:
        with when(columns <= tile.columns - tile.panel_width):
            with loop(0, ceiling_divide(columns, tile.panel_width)) as panel:
                one = replace(operands, right=operands.right.at(0, panel))
                multiply(replace(tile, panels=1), one, sums.at((0, panel * tile.panel_width), 2))
            leave_kernel()
    elif tile.vectors % 2 == 0 and operands.right.pointer.dtype is tile.instruction.dtype:
        with when((columns <= tile.panel_width // 2) & (rows > tile.rows - unit)):
            multiply(replace(tile, vectors=tile.vectors // 2), operands, sums)
            leave_kernel()
    for height in range(tile.rows, unit, -unit):
        with when(rows > height - unit):
            multiply(replace(tile, rows=height), operands, sums)
            leave_kernel()
    multiply(replace(tile, rows=unit), operands, sums)


def cost_of(tile: Tile, sink: Sink) -> EpilogueCost:
    return epilogue_cost(tile, lambda sums: sink.write((0, whole(tile.instruction.lanes)), sums))


@kernel
def finish_sums(rows: Index, columns: Index, sums: Strided, sink: Sink) -> None:
    """The epilogue of an edge, or one too heavy for the registers that a tile leaves free."""
    dtype = sums.pointer.dtype
    is_long = dtype is DType.float32 and sink.is_light and cost_of(machine().tile(dtype), sink).is_long
    with loop(0, rows) as row:
        in_long_strips(columns, dtype, lambda column: sink.write((row, column), sums[row, column]), is_long)
