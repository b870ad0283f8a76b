"""The middle level of a matrix product: one cache block, swept by register tiles."""

from dataclasses import dataclass

from regblock.dtypes import DType
from regblock.kernels.microkernel import (
    PREFETCHES_PER_ITERATION,
    TileOperands,
    finish_sums,
    finish_whole_tile,
    sum_tile,
)
from regblock.kernels.operands import Sink, Strided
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
    minimum,
    negation,
    otherwise,
    round_up,
    select,
    select_pointer,
    shared_kernel,
    strips,
    typed,
    when,
)


@dataclass(frozen=True)
class Rows:
    """A left operand as tiles read it. Row `r`, a multiple of the tile's rows, starts at `pointer + r * stride`."""

    pointer: Pointer
    stride: Index


def stages_left(tile: Tile, source: Strided) -> bool:
    """Whether `stage_left` may need its scratch memory."""
    unit = source.strides[-1]
    return (
        tile.packs_left or source.pointer.dtype is not tile.instruction.dtype or not isinstance(unit, int) or unit != 1
    )


def stage_left(tile: Tile, rows: Index, depth: Index, source: Strided, scratch: Pointer) -> Rows:
    """Rows are read where they lie if the tile can. `scratch` holds `depth` times `rows` rounded up to whole tiles."""
    if not stages_left(tile, source):
        return Rows(source.pointer, source.strides[0])
    if tile.packs_left:
        pack_left(tile, rows, depth, source, scratch)
        return Rows(scratch, depth)
    usable = source.pointer.dtype is scratch.dtype and equal(source.strides[1], 1)
    with when(negation(usable)):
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

    Meanwhile as much memory as `right` covers is prefetched from `following`, spread evenly over the tiles.
    """
    rows, depth, columns = shape
    width, row_tiles = tile.panel_width, ceiling_divide(rows, tile.rows)
    ahead_step: Index = 0
    if following is not None and tile.prefetch:
        ahead_step = ceiling_divide(tile.unroll * width // PREFETCHES_PER_ITERATION, row_tiles)
    ahead_per_tile = depth // tile.unroll * PREFETCHES_PER_ITERATION * ahead_step
    left_strides = (1, tile.rows) if tile.packs_left else (dynamic(left.stride), 1)
    with loop(0, row_tiles) as row_tile:
        row = row_tile * tile.rows
        height = minimum(rows - row, tile.rows)
        waiting = sums.memory.at((select(sums.spans, row, 0), 0), 2)
        whole_columns: Index = 0
        if sink.is_light:
            whole_columns = select(equal(height, tile.rows) & sums.last, columns // tile.columns * tile.columns, 0)

        def operands(column: Index) -> TileOperands:
            panel = column // width
            here = right.at(0, panel)
            ahead = here.pointer if following is None else following + panel * right.panel_stride
            return TileOperands(
                dynamic(depth),
                Strided(left.pointer + row * left.stride, left_strides),
                Panels(here.pointer, dynamic(here.panel_stride), here.depth_stride),
                ahead + row_tile * ahead_per_tile,
                dynamic(ahead_step),
            )

        if sink.is_light:
            with loop(0, whole_columns, tile.columns) as column:
                target, earlier = sink.at((row, column), 2), waiting.at((0, column), 2)
                with when(sums.resume):
                    finish_whole_tile(tile, operands(column), earlier, target)
                with otherwise():
                    finish_whole_tile(tile, operands(column), None, target)
        with loop(whole_columns, columns, tile.columns) as column:
            memory = Strided(waiting.pointer + column, (dynamic(waiting.strides[0]), 1))
            panels = dynamic(ceiling_divide(columns - column, width))
            sum_tile(tile, height, panels, operands(column), memory, typed(sums.resume, DType.bool))
        with when((whole_columns < columns) & sums.last):
            rest = waiting.at((0, whole_columns), 2)
            finish_sums(height, dynamic(columns - whole_columns), rest, sink.at((row, whole_columns), 2))
