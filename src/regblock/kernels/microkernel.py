"""The innermost level of a matrix product: tiles of accumulators, held in registers across K."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from regblock.kernels.operands import Sink, Strided
from regblock.kernels.pack import Panels
from regblock.lang import (
    Condition,
    Index,
    Pointer,
    Tile,
    Value,
    Variable,
    kernel,
    lane_count,
    leave_kernel,
    loop,
    machine,
    otherwise,
    prefetch,
    scaled,
    shared_kernel,
    strips,
    when,
    whole,
)

PREFETCHES_PER_ITERATION = 2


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

    def step(k: Index) -> None:
        lefts = instruction.load_left([left.at((row, k), 0).pointer for row in range(tile.rows)])
        panels = (right.at(k, panel).pointer for panel in range(tile.panels))
        rights: Iterator[Value] | list[Value]
        rights = (vector for panel in panels for vector in instruction.load_right(panel, tile.vectors))
        if len(accumulators) > 1:
            rights = list(rights)
        for row, a in zip(accumulators, lefts, strict=True):
            for accumulator, b in zip(row, rights, strict=True):
                instruction.accumulate(accumulator, a, b)

    unrolled = depth // tile.unroll * tile.unroll
    with loop(0, unrolled, tile.unroll) as k:
        for offset in range(tile.unroll):
            step(k + offset)
        for _ in range(PREFETCHES_PER_ITERATION * tile.prefetch):
            prefetch(ahead.get())
            ahead.set(ahead.get() + operands.ahead_step)
    if tile.unroll > 1:
        with loop(unrolled, depth) as k:
            step(k)
    for block, row in enumerate(accumulators):
        for vector, accumulator in enumerate(row):
            for offset, sums in enumerate(instruction.extract(accumulator)):
                yield block * instruction.rows + offset, whole(instruction.lanes) + scaled(vector, width), sums


@shared_kernel
def _sum_tile(tile: Tile, operands: TileOperands, sums: Strided, resume: Condition) -> None:
    results = list(tile_sums(tile, operands))
    with when(resume):
        for row, columns, value in results:
            sums[row, columns] = sums[row, columns] + value
    with otherwise():
        for row, columns, value in results:
            sums[row, columns] = value


@shared_kernel
def sum_tile(tile: Tile, rows: Index, panels: Index, operands: TileOperands, sums: Strided, resume: Condition) -> None:
    """Store a tile's sums, or add them to those stored. It may have fewer `rows` and `panels` than a whole one.

    Columns are written up to the end of the last panel, and rows up to a multiple of what one load covers.
    """
    unit = tile.instruction.left_rows
    if tile.panels > 1:
        with when(panels < tile.panels):
            with loop(0, panels) as panel:
                one = replace(operands, right=operands.right.at(0, panel))
                _sum_tile(replace(tile, panels=1), one, sums.at((0, panel * tile.panel_width), 2), resume)
            leave_kernel()
    for height in range(tile.rows, unit, -unit):
        with when(rows > height - unit):
            _sum_tile(replace(tile, rows=height), operands, sums, resume)
            leave_kernel()
    _sum_tile(replace(tile, rows=unit), operands, sums, resume)


@kernel
def finish_whole_tile(tile: Tile, operands: TileOperands, earlier: Strided | None, sink: Sink) -> None:
    """A whole tile, with its epilogue applied in registers. `earlier` holds the sums of earlier K blocks."""
    for row, columns, value in tile_sums(tile, operands):
        sink.write((row, columns), value if earlier is None else value + earlier[row, columns])


@kernel
def finish_sums(rows: Index, columns: Index, sums: Strided, sink: Sink) -> None:
    """The epilogue of an edge, or one too heavy for the registers that a tile leaves free."""
    with loop(0, rows) as row, strips(columns, machine().lanes(sums.pointer.dtype)) as column:
        sink.write((row, column), sums[row, column])
