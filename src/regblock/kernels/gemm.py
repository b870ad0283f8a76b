"""The matrix product, for every target and type.

Each task owns a block of rows and columns. It walks K in blocks; within one, it stages the left block once, and
then takes groups of panels from the right operand, each swept by all the rows while it is in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from regblock.kernels.block import Rows, Sums, stage_left, stages_left, sums_size, sweep
from regblock.kernels.grid import Side, choose_grid
from regblock.kernels.operands import Sink, Strided, offset_of
from regblock.kernels.pack import Panels, pack_right, widen_panels
from regblock.kernels.partition import balanced, share, size_of, task_count, unravel
from regblock.kernels.surplus import LessSurplus, add_surplus
from regblock.kernels.vector_products import has_unit_stride, vector_product
from regblock.lang import (
    Condition,
    Index,
    Pointer,
    Tile,
    Value,
    Variable,
    ceiling_divide,
    dynamic,
    equal,
    forever,
    index_variable,
    kernel,
    leave_kernel,
    leave_loop,
    loop,
    machine,
    maximum,
    minimum,
    negation,
    otherwise,
    parallel,
    round_up,
    select,
    tally,
    when,
)

_MULTIPLY_ADDS_PER_OPERATION = 8  # against one elementwise operation on one element, in time
_FETCHING_COST, _PACKING_COST = 2, 10  # of an element of an operand, in multiply-adds
_STREAMED_ROWS = 16  # of a right operand that is read in place: what hardware prefetchers can follow


@dataclass(frozen=True)
class Blocks:
    """The most rows and columns that a task takes, the most of K per pass, and the columns swept at a time."""

    rows: Index
    columns: Index
    depth: Index
    group: Index


class Left(Protocol):
    """A left operand: anything that can produce blocks of rows."""

    def is_staged(self, tile: Tile) -> bool: ...

    def stage(self, tile: Tile, origin: Sequence[Index], rows: Index, depth: Index, scratch: Pointer) -> Rows:
        """The block whose corner is `origin`, which is (*batch, row, k)."""


class Right(Protocol):
    """A right operand: anything that can produce groups of panels."""

    def blocks(self, tile: Tile, shape: Sequence[Index]) -> Blocks: ...

    def scratch_size(self, blocks: Blocks) -> Index:
        """In items, as whole tiles read them."""

    def stage(
        self,
        tile: Tile,
        shape: Sequence[Index],
        origin: Sequence[Index],
        depth: Index,
        columns: Index,
        scratch: Pointer,
    ) -> tuple[Panels, Index, Pointer | None]:
        """The panels at `origin`, which is (*batch, k, column); how many of `columns` they cover; what to prefetch."""


def _level2_elements(tile: Tile) -> int:
    """Half of the cache, for the block that stays; the other operand and the results pass through the rest."""
    return machine().caches.level2 // 2 // tile.instruction.left_item.size


@dataclass(frozen=True)
class Matrix:
    """An operand in its own layout, with strides for (*batch, row, column)."""

    source: Strided

    def is_staged(self, tile: Tile) -> bool:
        return stages_left(tile, self.source)

    def stage(self, tile: Tile, origin: Sequence[Index], rows: Index, depth: Index, scratch: Pointer) -> Rows:
        return stage_left(tile, rows, depth, self.source.at(origin, 2), scratch)


@dataclass(frozen=True)
class Packed:
    """A right operand that `pack_matrices` prepared. Its strides are those of the batch axes.

    Panels that are `narrow` are stored in fewer bits than they are multiplied in. One row widens them as it loads
    them; for more, each group is widened once, into scratch.
    """

    source: Strided
    narrow: bool = False

    def blocks(self, tile: Tile, shape: Sequence[Index]) -> Blocks:
        """A panel stays near level 1 while the left block, in level 2, passes over it."""
        *_, rows, depth, columns = shape
        if tile.rows == 1:
            return Blocks(1, maximum(columns, 1), maximum(depth, 1), _round_down(1024, tile.columns))
        fitting = machine().caches.level1 // tile.instruction.right_item.size // tile.panel_width
        least = 256 // (2 if tile.instruction.product.crossed else 1)
        depth_block = balanced(depth, maximum(fitting, least), tile.unroll)
        row_block = _round_down(_level2_elements(tile) // maximum(depth_block, least), tile.rows)
        column_block = select(
            depth_block < depth, _level2_elements(tile) // maximum(minimum(rows, row_block), 1), columns
        )
        group = _round_down(fitting * tile.panel_width // depth_block, tile.columns)
        return Blocks(row_block, maximum(column_block, group), depth_block, group)

    def scratch_size(self, blocks: Blocks) -> Index:
        is_one_row = isinstance(blocks.rows, int) and blocks.rows == 1
        return blocks.depth * blocks.group if self.narrow and not is_one_row else 0

    def stage(
        self,
        tile: Tile,
        shape: Sequence[Index],
        origin: Sequence[Index],
        depth: Index,
        columns: Index,
        scratch: Pointer,
    ) -> tuple[Panels, Index, Pointer | None]:
        *batch, k, column = origin
        width = tile.panel_width
        matrix = Panels(self.source.pointer + offset_of(batch, self.source.strides), shape[-2] * width, width)
        panels = matrix.at(k, column // width)
        is_last = column + columns >= shape[-1]
        following = panels.pointer + select(is_last, 0, columns * shape[-2])
        if self.narrow and tile.rows > 1:
            stored = Panels(panels.pointer, dynamic(panels.panel_stride), width)
            with tally.converting(depth * columns * scratch.dtype.size):
                widen_panels(tile, dynamic(depth), dynamic(ceiling_divide(columns, width)), stored, scratch)
            panels = Panels(scratch, depth * width, width)
        return panels, columns, following


@dataclass(frozen=True)
class Unpacked:
    """A right operand that is packed a group at a time, or read in place if too few rows would repay that."""

    source: Strided

    def _in_place(self, tile: Tile, shape: Sequence[Index]) -> Condition:
        *_, rows, depth, columns = shape
        item = tile.instruction.right_item
        if self.source.pointer.dtype is not item:
            return False
        cheap = (rows <= 3 * tile.rows) | (depth * columns * item.size <= machine().caches.level1)
        return equal(self.source.strides[-1], 1) & cheap

    def blocks(self, tile: Tile, shape: Sequence[Index]) -> Blocks:
        """A group stays in level 2 while rows, a tile at a time in level 1, pass over it."""
        *_, depth, columns = shape
        room = _level2_elements(tile)
        streams = self._in_place(tile, shape) & (depth * columns > room // 4)
        depth_block = balanced(depth, select(streams, _STREAMED_ROWS, 256), tile.unroll)
        group = _round_down(minimum(room // depth_block, select(streams, 2048, 512)), tile.columns)
        return Blocks(_round_down(4 * room // group, tile.rows), group, depth_block, group)

    def scratch_size(self, blocks: Blocks) -> Index:
        return blocks.depth * blocks.group

    def stage(
        self,
        tile: Tile,
        shape: Sequence[Index],
        origin: Sequence[Index],
        depth: Index,
        columns: Index,
        scratch: Pointer,
    ) -> tuple[Panels, Index, Pointer | None]:
        source, width = self.source.at(origin, 2), tile.panel_width
        pointer = Variable(scratch)
        panel_stride, depth_stride, covered = (
            index_variable(depth * width),
            index_variable(width),
            index_variable(columns),
        )
        with when(self._in_place(tile, shape) & (columns >= width)):  # a partial panel is packed, for its zeros
            pointer.set(source.pointer.cast(scratch.dtype))
            panel_stride.set(width)
            depth_stride.set(source.strides[0])
            covered.set(columns // width * width)
        with otherwise():
            pack_right(tile, depth, columns, source, scratch)
        return Panels(pointer.get(), panel_stride.get(), depth_stride.get()), covered.get(), None


def _round_down(size: Index, unit: Index) -> Index:
    """To a multiple of `unit`, but not to zero."""
    return maximum(size // unit, 1) * unit


@kernel
def gemm(tile: Tile, row_tile: Tile, shape: tuple[Index, ...], left: Left, right: Right, sink: Sink) -> None:
    """`shape` is (*batch, M, K, N), and `sink` spans (*batch, M, N)."""
    *batch, rows, _, columns = shape
    with when(equal(size_of((*batch, rows, columns)), 0)):
        leave_kernel()
    if isinstance(left, Matrix) and isinstance(right, Unpacked):
        _if_vector(tile, shape, left.source, right.source, sink)
    with when(equal(rows, 1)):
        launch(row_tile, shape, left, right, sink)
    with otherwise():
        launch(tile, shape, left, right, sink)


def _if_vector(tile: Tile, shape: tuple[Index, ...], left: Strided, right: Strided, sink: Sink) -> None:
    """Does the whole product, and leaves the kernel, if either operand is one vector and nothing needs converting."""
    *batch, rows, depth, columns = shape
    if not left.pointer.dtype is right.pointer.dtype is tile.instruction.dtype:
        return
    *leading, row_stride, depth_stride = left.strides
    with when(equal(rows, 1) & has_unit_stride(right)):
        vector_product((*batch, depth, columns), Strided(left.pointer, (*leading, depth_stride)), right, sink, False)
        leave_kernel()
    with when(equal(columns, 1) & has_unit_stride(left)):
        turned = Strided(left.pointer, (*leading, depth_stride, row_stride))
        vector_product((*batch, depth, rows), Strided(right.pointer, right.strides[:-1]), turned, sink, True)
        leave_kernel()


def launch(tile: Tile, shape: tuple[Index, ...], left: Left, right: Right, sink: Sink) -> None:
    """Blocks are no larger than the caches allow, and smaller where the threads need more of them."""
    *batch, rows, depth, columns = shape
    most = right.blocks(tile, shape)
    row_tiles, column_tiles = ceiling_divide(rows, tile.rows), ceiling_divide(columns, tile.columns)
    work = size_of(batch) * maximum(rows, 4) * maximum(depth, 8) * columns // _MULTIPLY_ADDS_PER_OPERATION
    row_staging = _PACKING_COST if left.is_staged(tile) else _FETCHING_COST
    column_staging = _PACKING_COST if isinstance(right, Unpacked) else 2 * _FETCHING_COST
    row_parts, column_parts = choose_grid(
        task_count(work, work + 1, 1),
        size_of(batch),
        Side(row_tiles, tile.rows, ceiling_divide(rows, most.rows), row_staging),
        Side(column_tiles, tile.columns, minimum(ceiling_divide(columns, most.columns), column_tiles), column_staging),
    )
    column_block = ceiling_divide(column_tiles, column_parts) * tile.columns
    row_block = 1 if tile.rows == 1 else ceiling_divide(row_tiles, row_parts) * tile.rows
    blocks = Blocks(row_block, column_block, most.depth, minimum(most.group, column_block))
    size = sum(_scratch_sizes(tile, depth, blocks, left, right))
    parts = (*batch, row_parts, column_parts)
    parallel(size_of(parts), size, _multiply_block, tile, shape, parts, blocks, left, right, sink)


def _scratch_sizes(tile: Tile, depth: Index, blocks: Blocks, left: Left, right: Right) -> list[Index]:
    """Bytes for the left block, the right group, the sums and the rows' surplus. Each is a multiple of a cache line."""
    several = depth > blocks.depth
    sums = sums_size(tile, select(several, blocks.rows, 1), select(several, blocks.columns, blocks.group))
    instruction = tile.instruction
    sizes = (
        blocks.rows * blocks.depth * instruction.left_item.size if left.is_staged(tile) else 0,
        right.scratch_size(blocks) * instruction.right_item.size,
        sums * instruction.dtype.size,
        blocks.rows * instruction.dtype.size if instruction.product.crossed else 0,
    )
    return [round_up(size, 64) for size in sizes]


def _multiply_block(
    task: Value,
    scratch: Pointer,
    tile: Tile,
    shape: tuple[Index, ...],
    parts: tuple[Index, ...],
    blocks: Blocks,
    left: Left,
    right: Right,
    sink: Sink,
) -> None:
    *_, all_rows, all_depth, all_columns = shape
    *batch, row_part, column_part = unravel(task, parts)
    row, rows = share(row_part, parts[-2], all_rows, tile.rows)
    column, columns = share(column_part, parts[-1], all_columns, tile.columns)
    instruction, sizes = tile.instruction, _scratch_sizes(tile, all_depth, blocks, left, right)
    types = (instruction.left_item, instruction.right_item, instruction.dtype, instruction.dtype)
    left_scratch, right_scratch, sums_scratch, surplus = (
        (scratch + sum(sizes[:part])).cast(dtype) for part, dtype in enumerate(types)
    )
    sink = sink.at((*batch, row, column), 2)
    if instruction.product.crossed:
        sink = LessSurplus(surplus, sink)
    several = all_depth > blocks.depth
    with loop(0, maximum(all_depth, 1), blocks.depth) as k:
        depth = minimum(all_depth - k, blocks.depth)
        with tally.converting(
            rows * depth * left_scratch.dtype.size, left.is_staged(tile) and type(left) is not Matrix
        ):
            staged = left.stage(tile, (*batch, row, k), rows, depth, left_scratch)
        if instruction.product.crossed:
            add_surplus(
                tile, dynamic(rows), dynamic(depth), Rows(staged.pointer, dynamic(staged.stride)), k > 0, surplus
            )
        done = index_variable(0)
        with forever():
            start = done.get()
            origin, most = (*batch, k, column + start), minimum(columns - start, blocks.group)
            panels, count, following = right.stage(tile, shape, origin, depth, most, right_scratch)
            stride = round_up(count, tile.panel_width)
            memory = Strided(sums_scratch + select(several, start * blocks.rows, 0), (dynamic(stride), 1))
            sums = Sums(memory, several, several & (k > 0), negation(several) | (k + blocks.depth >= all_depth))
            sweep(tile, (rows, depth, count), staged, panels, sums, sink.at((0, start), 2), following)
            done.set(start + count)
            with when(start + count >= columns):
                leave_loop()
