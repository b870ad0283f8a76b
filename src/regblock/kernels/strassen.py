"""Large float32 products by constant weights, with 23% fewer multiplications.

The panels are the plain product's own; their sums are made a group at a time, so weights take no more memory. A model
of the costs decides on each request. The plain product takes what it leaves: small shapes, the last few columns, and
everything if a row is not finite, since the sums would spread that to its neighbours.
"""

from dataclasses import replace
from itertools import accumulate

from regblock.dtypes import DType
from regblock.kernels.gemm import gemm
from regblock.kernels.grid import Side, choose_grid
from regblock.kernels.microkernel import finish_sums
from regblock.kernels.operands import Sink, Strided
from regblock.kernels.pack import Panels
from regblock.kernels.partition import balanced, share
from regblock.kernels.staging import Blocks, Left, Packed
from regblock.kernels.strassen_steps import PARTS, Workspace, multiply_group, stage_left_operands, workspace_sizes
from regblock.lang import (
    Index,
    Pointer,
    Tile,
    Value,
    ceiling_divide,
    dynamic,
    equal,
    index_variable,
    kernel,
    local,
    loop,
    machine,
    maximum,
    minimum,
    parallel,
    round_up,
    select,
    shared_kernel,
    tally,
    thread_count,
    when,
)

_FEWEST_ROWS = 48
_BEST_DEPTH, _MOST_DEPTH = 448, 768
_LEVEL3_SHARE = 1536 * 1024  # bytes that one core can expect of an outer cache
_PERCENTAGE = 78  # of the plain method's time that the 49 products take: their tiles are shorter
# In stores: the cost of each element of the left operand, of the right, and of the result for each block of K.
_LEFT_STORES, _RIGHT_STORES, _RESULT_STORES = 7, 4, 6


@kernel
def strassen_gemm(
    tile: Tile, row_tile: Tile, shape: tuple[Index, int, int], left: Left, right: Packed, sink: Sink
) -> None:
    """As `gemm`. K is a multiple of `PARTS`."""
    rows, depth, columns = shape
    unit, done = PARTS * tile.panel_width, index_variable(0)
    with when((rows >= _FEWEST_ROWS) & (columns >= unit)):
        numbers, covered = local(DType.int64, 4), columns // unit * unit
        _plan(tile, right.narrow, dynamic(rows), dynamic(depth), dynamic(covered), numbers)
        parts, depth_block, refused = (numbers[0], numbers[1]), numbers[2], numbers + 3
        with when(equal(refused[0], 0)):
            height = ceiling_divide(ceiling_divide(rows, _row_unit(tile)), parts[0]) * _row_unit(tile)
            width = select(depth_block < depth, ceiling_divide(covered // unit, parts[1]) + 1, 1) * unit
            blocks = Blocks(height, width, depth_block, unit)
            scratch = sum(_scratch_sizes(tile, blocks, left)) * DType.float32.size
            arguments = tile, (rows, depth, covered), parts, blocks, left, right.source.pointer, sink, refused
            parallel(parts[0] * parts[1], scratch, _multiply_block, *arguments)
        done.set(select(refused[0] > 0, 0, covered))
    start = done.get()
    rest = replace(right, source=Strided(right.source.pointer + start * depth, ()))
    gemm(tile, row_tile, (rows, depth, columns - start), left, rest, sink.at((0, start), 2))


def _unpacked() -> Tile:
    """A tile for which the left operand is staged as plain rows."""
    return machine().row_tile(DType.float32)


def _row_unit(tile: Tile) -> int:
    return PARTS * tile.instruction.left_rows


@shared_kernel
def _plan(tile: Tile, is_narrow: bool, rows: Index, depth: Index, columns: Index, numbers: Pointer) -> None:
    """Gives the parts of the rows and of the columns, the most of K per pass, and 1 if the plain method is quicker.

    A block's left operands stream past each group from the outer caches, and so do its sums if K takes several passes.
    """
    unit, store, threads = PARTS * tile.panel_width, machine().store_cost, thread_count()
    row_unit = _row_unit(tile)
    room = (machine().caches.level2 + _LEVEL3_SHARE) // DType.float32.size
    area = room * PARTS**2 // 49
    fewest = ceiling_divide(rows, area // min(_BEST_DEPTH, area // _FEWEST_ROWS))
    block_rows = ceiling_divide(rows, fewest)
    depth_block = balanced(depth, minimum(area // block_rows, _MOST_DEPTH), PARTS * tile.unroll)
    fewest_columns = select(depth_block < depth, ceiling_divide(columns, room // 2 // block_rows), 1)
    panels = columns // tile.panel_width
    sides = (
        Side(ceiling_divide(rows, row_unit), row_unit, fewest, (_LEFT_STORES + 2 * tile.packs_left) * store),
        Side(panels, tile.panel_width, minimum(fewest_columns, panels), _RIGHT_STORES * store),
    )
    parts = choose_grid(threads, 1, *sides)
    height, width = (side.longest(count) for side, count in zip(sides, parts, strict=True))
    products = height * width * (_PERCENTAGE + 100 * _RESULT_STORES * store // depth_block) // 100
    task = products + height * sides[0].staging + round_up(width, unit) * sides[1].staging
    plain = (rows + is_narrow * store) * columns // threads + height + width
    numbers[0], numbers[1], numbers[2] = *parts, depth_block
    numbers[3] = select(task * ceiling_divide(parts[0] * parts[1], threads) < plain, 0, 1)


def _scratch_sizes(tile: Tile, blocks: Blocks, left: Left) -> list[Index]:
    """In elements: the left block if it must be gathered, the sums, and a `Workspace`."""
    gathered = round_up(blocks.rows * blocks.depth, 16) if left.is_staged(_unpacked()) else 0
    return [gathered, blocks.rows * blocks.columns, *workspace_sizes(tile, blocks.rows // PARTS, blocks.depth // PARTS)]


def _multiply_block(
    task: Value,
    scratch: Pointer,
    tile: Tile,
    shape: tuple[Index, int, Index],
    parts: tuple[Index, Index],
    blocks: Blocks,
    left: Left,
    weights: Pointer,
    sink: Sink,
    refused: Pointer,
) -> None:
    all_rows, all_depth, all_columns = shape
    width, unit = tile.panel_width, blocks.group
    row, rows = share(task // parts[1], parts[0], all_rows, _row_unit(tile))
    first, panels = share(task % parts[1], parts[1], all_columns // width)
    starts = accumulate(_scratch_sizes(tile, blocks, left)[:-1], initial=0)
    gathered, all_sums, *areas = (scratch.cast(DType.float32) + start for start in starts)
    matrix, start, end = Panels(weights, dynamic(all_depth * width), width), first // PARTS * PARTS, first + panels
    with loop(0, all_depth, blocks.depth) as k:
        depth = minimum(all_depth - k, blocks.depth)
        is_last, work = k + depth >= all_depth, Workspace.of(tile, ceiling_divide(rows, PARTS), depth // PARTS, areas)
        with tally.converting(rows * depth * 49 // PARTS**2 * DType.float32.size):
            staged = left.stage(_unpacked(), (row, k), rows, depth, gathered)
            stage_left_operands(tile, rows, Strided(staged.pointer, (dynamic(staged.stride), 1)), work, refused)
        with loop(start, select(refused[0] > 0, start, end), PARTS) as panel:
            top, bottom = (_rows_above(tile, work.height, each - panel) for each in (first, end))
            has_next = panel + PARTS < end
            following = matrix.at(select(has_next | is_last, k, k + depth), select(has_next, panel + PARTS, start))
            sums = all_sums + select(blocks.depth < all_depth, (panel - start) * width * blocks.rows, 0)
            with when(top < bottom):
                multiply_group(tile, work.lower(top, bottom - top), matrix.at(k, panel), following, sums, k > 0)
            with when(is_last):
                here = sink.at((row + PARTS * top, panel * width), 2)
                finish_sums(minimum(PARTS * bottom, rows) - PARTS * top, unit, Strided(sums, (unit, 1)), here)


def _rows_above(tile: Tile, height: Index, panels: Index) -> Index:
    """Tasks that share a group each multiply all of its panels, by a share of the rows. This is that of `panels`."""
    return minimum(round_up(height * maximum(panels, 0) // PARTS, tile.rows if tile.packs_left else 1), height)
