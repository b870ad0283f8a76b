"""The middle level of a matrix product: one cache block, swept by register tiles."""

from collections.abc import Callable
from dataclasses import dataclass

from regblock.dtypes import DType
from regblock.kernels.microkernel import (
    TileOperands,
    cost_of,
    edge_tile,
    finish_sums,
    prefetches_per_iteration,
    whole_tile,
)
from regblock.kernels.operands import Sink, Strided, stored_in
from regblock.kernels.pack import Panels, pack_left
from regblock.lang import (
    Condition,
    Index,
    Pointer,
    Tile,
    ceiling_divide,
    dynamic,
    equal,
    loop,
    machine,
    maximum,
    minimum,
    negation,
    round_up,
    select,
    select_pointer,
    shared_kernel,
    strips,
    tally,
    typed,
    when,
)
from regblock.lang.budget import runs_in_registers

CACHE_LINE = 64


@dataclass(frozen=True)
class Rows:
    """A left operand as tiles read it. Row `r`, a multiple of the tile's rows, starts at `pointer + r * stride`."""

    pointer: Pointer
    stride: Index


def stages_left(tile: Tile, source: Strided) -> bool:
    """Whether `stage_left` may need its scratch memory."""
    unit, is_converted = source.strides[-1], source.pointer.dtype is not tile.instruction.left_item
    return tile.packs_left or is_converted or not isinstance(unit, int) or unit != 1


def stage_left(tile: Tile, rows: Index, depth: Index, source: Strided, scratch: Pointer) -> Rows:
    """Rows are read where they lie if the tile can. `scratch` holds `depth` times `rows` rounded up to whole tiles."""
    if not stages_left(tile, source):
        return Rows(source.pointer, source.strides[0])
    if tile.packs_left:
        pack_left(tile, rows, depth, source, scratch)
        return Rows(scratch, depth)
    usable = source.pointer.dtype is scratch.dtype and equal(source.strides[1], 1)
    with when(negation(usable)), tally.converting(rows * depth * scratch.dtype.size):
        _copy_rows(dynamic(rows), dynamic(depth), source, scratch)
    return Rows(select_pointer(usable, source.pointer, scratch), select(usable, source.strides[0], depth))


@shared_kernel
def _copy_rows(rows: Index, depth: Index, source: Strided, destination: Pointer) -> None:
    with loop(0, rows) as row, strips(depth, machine().lanes(destination.dtype)) as k:
        destination[k + row * depth] = source[row, k]


@dataclass(frozen=True)
class Sums:
    """Sums that wait in scratch memory, padded to whole tiles: between K blocks, and for an epilogue.

    `resume` says that earlier K blocks are stored, and `last` that no more follow. With `spans` False, there is only
    one K block, and `memory` need only hold one row of tiles.
    """

    memory: Strided
    spans: Condition = False
    resume: Condition = False
    last: Condition = True


def sums_size(tile: Tile, rows: Index, columns: Index) -> Index:
    return round_up(rows, tile.rows) * round_up(columns, tile.panel_width)


def _has_room_for(tile: Tile, sink: Sink) -> bool:
    """Whether the register budget lets a tile write to `sink` straight from its accumulators."""
    return sink.is_light and runs_in_registers(machine(), tile, cost_of(tile, sink))


def left_tile(tile: Tile, start: Pointer, stride: Index) -> Strided:
    """One tile of `Rows`, by (row, k)."""
    return Strided(start, (1, tile.rows) if tile.packs_left else (stride, 1))


def tile_height(tile: Tile, rows: Index) -> Index:
    """How many of the remaining `rows` the next tile takes. A very low one would wait on its own sums."""
    if tile.packs_left:
        return minimum(rows, tile.rows)
    return select(rows > tile.rows + tile.rows // 3, tile.rows, select(rows > tile.rows, (rows + 1) // 2, rows))


def sweep(
    tile: Tile,
    shape: tuple[Index, Index, Index],
    left: Rows,
    right: Panels,
    sums: Sums,
    sink: Sink,
    following: Pointer | None = None,
) -> None:
    """Multiply a block of (rows, depth, columns), a row of tiles at a time.

    Meanwhile as many items as `right` covers are prefetched from `following`, by the last tiles of rows. The
    others prefetch what they already have: it costs nothing, where asking twice for a line on its way stalls.
    """
    rows, depth, columns = shape
    tally.multiply_adds(rows, depth, columns, tile.instruction.product.group)
    width, row_tiles = tile.panel_width, ceiling_divide(rows, tile.rows)
    fetched_type = (right.pointer if following is None else following).dtype
    line = CACHE_LINE // fetched_type.size
    first_fetching = maximum(row_tiles - ceiling_divide(tile.unroll * width, prefetches_per_iteration(tile) * line), 0)
    is_fused = _has_room_for(tile, sink)
    in_registers = sums.last & is_fused
    with loop(0, row_tiles) as row_tile:
        row = row_tile * tile.rows
        height = minimum(rows - row, tile.rows)
        waiting = sums.memory.at((select(sums.spans, row, 0), 0), 2)
        whole_columns = select(equal(height, tile.rows), columns // tile.columns * tile.columns, 0)
        fetches = following is not None and row_tile >= first_fetching
        fetched = (row_tile - first_fetching) * (depth // tile.unroll * prefetches_per_iteration(tile) * line)

        def operands(column: Index, size: Callable[[Index], Index]) -> TileOperands:
            panel = column // width
            here = right.at(0, panel)
            ahead, step = here.pointer.cast(fetched_type), select(fetches, line, 0)
            if following is not None:
                ahead = select_pointer(fetches, following + panel * right.panel_stride + fetched, ahead)
            return TileOperands(
                size(depth),
                left_tile(tile, left.pointer + row * left.stride, size(left.stride)),
                Panels(here.pointer, size(here.panel_stride), here.depth_stride),
                ahead,
                dynamic(step),
            )

        with loop(0, whole_columns, tile.columns) as column:
            given, memory = operands(column, lambda size: size), waiting.at((0, column), 2)
            if is_fused:
                with when(in_registers):
                    whole_tile(tile, given, memory, sums.resume, sink.at((row, column), 2))
            with when(negation(in_registers)):
                whole_tile(tile, given, memory, sums.resume, stored_in(memory))
        with loop(whole_columns, columns, tile.columns) as column:
            memory = Strided(waiting.pointer + column, (dynamic(waiting.strides[0]), 1))
            resume = typed(sums.resume, DType.bool)
            edge_tile(tile, height, dynamic(columns - column), operands(column, dynamic), memory, resume)
        finished = select(in_registers, whole_columns, 0)
        with when((finished < columns) & sums.last):
            rest = waiting.at((0, finished), 2)
            finish_sums(height, dynamic(columns - finished), rest, sink.at((row, finished), 2))
