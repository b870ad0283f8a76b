"""The steps of Strassen's method, applied twice: 49 products of sixteenths, where the plain method takes 64.

A block is cut four ways along each axis. The parts of rows and of columns interleave, as neighbouring rows and
neighbouring panels, and those of K follow one another. Part `2 * outer + inner` belongs to half `outer` of the first
application and half `inner` of the second. For each outer product, one pass makes all seven inner operands.

The method adds rows to their neighbours, so each is first scaled by a power of two to a peak between 1 and 2. Its error
is then relative to its own size.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from regblock.dtypes import DType
from regblock.kernels.block import edge_height, whole_rows_of
from regblock.kernels.microkernel import CACHE_LINE, tile_sums
from regblock.kernels.operands import Strided
from regblock.kernels.pack import Panels, pack_left
from regblock.kernels.tiling import Edge, Factors, Rows, edge_tiles
from regblock.lang import (
    Condition,
    Index,
    Literal,
    Pointer,
    Running,
    Tile,
    Value,
    Variable,
    ceiling_divide,
    dynamic,
    lane_count,
    loop,
    machine,
    maximum,
    minimum,
    multiply_add,
    otherwise,
    prefetch,
    reinterpret,
    round_up,
    select,
    shared_kernel,
    strips,
    tally,
    when,
    whole,
)

PARTS = 4
# A term is (sign, half of the rows, half of the columns). For each of the seven products: the terms of its left
# operand, those of its right, and the quarters of the result that it is added to.
Terms = tuple[tuple[int, int, int], ...]
_SCHEME: tuple[tuple[Terms, Terms, Terms], ...] = (
    (((1, 0, 0), (1, 1, 1)), ((1, 0, 0), (1, 1, 1)), ((1, 0, 0), (1, 1, 1))),
    (((1, 1, 0), (1, 1, 1)), ((1, 0, 0),), ((1, 1, 0), (-1, 1, 1))),
    (((1, 0, 0),), ((1, 0, 1), (-1, 1, 1)), ((1, 0, 1), (1, 1, 1))),
    (((1, 1, 1),), ((1, 1, 0), (-1, 0, 0)), ((1, 0, 0), (1, 1, 0))),
    (((1, 0, 0), (1, 0, 1)), ((1, 1, 1),), ((1, 0, 1), (-1, 0, 0))),
    (((1, 1, 0), (-1, 0, 0)), ((1, 0, 0), (1, 0, 1)), ((1, 1, 1),)),
    (((1, 0, 1), (-1, 1, 1)), ((1, 1, 0), (1, 1, 1)), ((1, 0, 0),)),
)
_LEFT, _RIGHT, _RESULT = zip(*_SCHEME, strict=True)
_QUARTERS = ((0, 0), (0, 1), (1, 0), (1, 1))
_COUNT = len(_SCHEME)
_LARGEST_EXPONENT = 127 + 64  # biased. With weights below 2**32, no sum of such a row can overflow
_GAP = CACHE_LINE // DType.float32.size


@dataclass(frozen=True)
class Workspace:
    """For a block of `PARTS * height` rows and `PARTS * depth` of K, and one group of `PARTS` panels at a time.

    `left` has 49 operands, `spacing` apart; `unpacked`, `right` and `products` have seven; and the last two a number
    for each row.
    """

    height: Index
    depth: Index
    spacing: Index
    left: Pointer
    unpacked: Pointer
    right: Pointer
    products: Pointer
    scales: Pointer
    unscales: Pointer

    @staticmethod
    def of(tile: Tile, height: Index, depth: Index, areas: Sequence[Pointer]) -> "Workspace":
        return Workspace(height, depth, _row_spacing(tile, height, depth), *areas)

    def lower(self, top: Index, height: Index) -> "Workspace":
        """For multiplying only some of the rows that were staged."""
        return replace(self, height=height, left=self.left + top * self.depth, unscales=self.unscales + PARTS * top)


def _spacing(count: Index) -> Index:
    """Between operands that one pass writes: an odd number of lines, so that they fall into different cache sets."""
    return round_up(count, 2 * _GAP) + _GAP


def _row_spacing(tile: Tile, height: Index, length: Index) -> Index:
    return _spacing((round_up(height, tile.rows) if tile.packs_left else height) * length)


def workspace_sizes(tile: Tile, height: Index, depth: Index) -> list[Index]:
    """In elements, for each pointer of a `Workspace`."""
    left, product = (_row_spacing(tile, height, length) for length in (depth, tile.panel_width))
    sevens = _COUNT * left, left * tile.packs_left, _spacing(depth * tile.panel_width), product
    return [*(_COUNT * size for size in sevens), *[_spacing(PARTS * height)] * 2]


def _signed_sum(terms: Iterable[tuple[int, Value]]) -> Value:
    """The first sign is positive."""
    (_, total), *rest = terms
    for sign, value in rest:
        total = total + value if sign > 0 else total - value
    return total


def _inner_operands(scheme: Iterable[Terms], quarters: dict[tuple[int, int], Value]) -> Iterator[Value]:
    return (_signed_sum((sign, quarters[row, column]) for sign, row, column in terms) for terms in scheme)


@shared_kernel
def stage_left_operands(tile: Tile, rows: Index, source: Strided, work: Workspace, refused: Pointer) -> None:
    """Sets `refused` if a row is too large, or not finite. Rows past the last count as zeros."""
    lanes = machine().lanes(DType.float32)
    with loop(0, PARTS * work.height) as row:
        peak = Running("maximum", DType.int32, lanes)
        with strips(select(row < rows, PARTS * work.depth, 0), lanes) as k:
            peak.include(reinterpret(source[row, k], DType.int32) & 0x7FFFFFFF)
        bits = peak.result()
        exponent = maximum(bits >> 23, 1)
        with when(exponent > _LARGEST_EXPONENT):
            refused[0] = 1
        work.scales[row] = select(bits > 0, reinterpret((254 - exponent) << 23, DType.float32), 0.0)
        work.unscales[row] = select(bits > 0, reinterpret(exponent << 23, DType.float32), 0.0)
    spacing = work.spacing
    for outer, terms in enumerate(_LEFT):
        places = tuple((dynamic(2 * row), 2 * column * work.depth) for _, row, column in terms)
        signs = tuple(Literal(sign, DType.float32) for sign, _, _ in terms)
        operands = work.left + outer * _COUNT * spacing
        _mix_rows(rows, source, work, signs, places, work.unpacked if tile.packs_left else operands)
        if tile.packs_left:
            with loop(0, _COUNT * spacing, spacing) as start:
                mixed = Strided(work.unpacked + start, (work.depth, 1))
                pack_left(tile, work.height, work.depth, mixed, operands + start)


@shared_kernel
def _mix_rows(
    rows: Index,
    source: Strided,
    work: Workspace,
    signs: tuple[Value, ...],
    places: tuple[tuple[Index, Index], ...],
    destination: Pointer,
) -> None:
    with loop(0, work.height) as row:
        terms: list[list[tuple[Value, Pointer]]] = [[], []]
        for half, chosen in enumerate(terms):
            for sign, (part, k) in zip(signs, places, strict=True):
                actual = PARTS * row + part + half
                chosen.append((sign * work.scales[actual], source.at((minimum(actual, rows - 1), k), 0).pointer))
        with strips(work.depth, machine().short_lanes(DType.float32)) as k:
            quarters = {}
            for half, step in _QUARTERS:
                (scale, value), *rest = ((scale, start[k + step * work.depth]) for scale, start in terms[half])
                quarters[half, step] = multiply_add(*rest[0], scale * value) if rest else scale * value
            for inner, value in enumerate(_inner_operands(_LEFT, quarters)):
                destination[k + (inner * work.spacing + row * work.depth)] = value


@shared_kernel
def multiply_group(
    tile: Tile, work: Workspace, panels: Panels, following: Panels, sums: Pointer, resume: Condition
) -> None:
    """Store the block's product with `PARTS` panels in `sums`, row by row, or add it to them.

    Meanwhile the `following` panels are fetched, evenly, since they probably come from memory.
    """
    width, depth, height = tile.panel_width, work.depth, work.height
    tally.multiply_adds(_COUNT**2, height, depth, width)
    written: set[tuple[int, int]] = set()
    for outer, (right, result) in enumerate(zip(_RIGHT, _RESULT, strict=True)):
        sources = tuple((sign, panels.at(2 * k * depth, 2 * panel).pointer) for sign, k, panel in right)
        with tally.converting(_COUNT * depth * width * DType.float32.size):
            _mix_panels(tile, depth, sources, panels.panel_stride, work.right)
        ahead = following.at(0, min(outer // 2, PARTS - 1)).pointer + outer % 2 * 2 * depth * width
        count = (2 if outer < _COUNT - 1 else PARTS) * depth * width
        _seven_products(tile, work, work.left + outer * _COUNT * work.spacing, ahead, count)
        targets = tuple(
            _Target(
                sums + 2 * (row * PARTS + panel) * width,
                work.unscales + 2 * row,
                Literal(sign, DType.float32),
                resume | Literal((row, panel) in written, DType.bool),
            )
            for sign, row, panel in result
        )
        _add_products(tile, height, work.products, targets)
        written |= {(row, panel) for _, row, panel in result}


@shared_kernel
def _mix_panels(
    tile: Tile, depth: Index, sources: tuple[tuple[int, Pointer], ...], panel_stride: Index, destination: Pointer
) -> None:
    instruction, width = tile.instruction, tile.panel_width
    spacing = _spacing(depth * width)
    with loop(0, depth * width, width) as start:
        rows = {
            (half, panel): [
                (
                    sign,
                    instruction.load_right(
                        source + (half * depth * width + panel * panel_stride) + start, tile.vectors
                    ),
                )
                for sign, source in sources
            ]
            for half, panel in _QUARTERS
        }
        for vector in range(tile.vectors):
            quarters = {key: _signed_sum((sign, next(row)) for sign, row in terms) for key, terms in rows.items()}
            lanes = whole(instruction.lanes) + vector * lane_count(instruction.lanes)
            for inner, value in enumerate(_inner_operands(_RIGHT, quarters)):
                (destination + inner * spacing + start)[lanes] = value


@shared_kernel
def _seven_products(tile: Tile, work: Workspace, left: Pointer, ahead: Pointer, count: Index) -> None:
    """Each tile prefetches the next one's rows. Between them, `count` elements are prefetched from `ahead`."""
    width, depth, height = tile.panel_width, work.depth, work.height
    line, upcoming = CACHE_LINE // ahead.dtype.size, Variable(ahead)
    lines = ceiling_divide(count, line * _COUNT * ceiling_divide(height, tile.rows)) * tile.prefetch
    whole_rows = whole_rows_of(tile, height)

    def prefetch_lines() -> None:
        with loop(0, lines):
            prefetch(upcoming.get())
            upcoming.set(upcoming.get() + line)

    with loop(0, _COUNT) as inner:
        rows = Rows(left + inner * work.spacing, depth)
        factors = Factors(depth, rows, Panels(work.right + inner * _spacing(depth * width), 0, width))
        sums = Strided(work.products + inner * _row_spacing(tile, height, width), (width, 1))
        with loop(0, whole_rows, tile.rows) as row:
            prefetch_lines()
            for offset, columns, value in tile_sums(
                tile, factors.at(tile, row, 0).of_first_tile(tile, tile.rows, True)
            ):
                sums[row + offset, columns] = value
        with loop(whole_rows, height, step := edge_height(tile, height - whole_rows)) as row:
            prefetch_lines()
            here, rest = Strided(sums.pointer + row * width, (dynamic(width), 1)), factors.at(tile, row, 0).shareable()
            edge_tiles(
                tile, Edge(minimum(height - row, step), dynamic(width), rest, here, Literal(0, DType.bool), here)
            )


@dataclass(frozen=True)
class _Target:
    """A quarter of the sums, which an outer product is added to, or stored in."""

    sums: Pointer
    unscales: Pointer
    sign: Value
    is_added: Value


@shared_kernel
def _add_products(tile: Tile, height: Index, products: Pointer, targets: tuple[_Target, ...]) -> None:
    width, lanes = tile.panel_width, tile.instruction.lanes
    with loop(0, height) as row:
        factors = [[each.sign * each.unscales[PARTS * row + half] for half in (0, 1)] for each in targets]
        for vector in range(tile.vectors):
            column = whole(lanes) + vector * lane_count(lanes)
            terms: dict[tuple[int, int], list[tuple[int, Value]]] = {quarter: [] for quarter in _QUARTERS}
            for inner, result in enumerate(_RESULT):
                product = (products + inner * _row_spacing(tile, height, width) + row * width)[column]
                for sign, half, panel in result:
                    terms[half, panel].append((sign, product))
            quarters = {quarter: _signed_sum(each) for quarter, each in terms.items()}
            for target, factor in zip(targets, factors, strict=True):
                places = {
                    (half, panel): target.sums + ((PARTS * row + half) * PARTS + panel) * width
                    for half, panel in _QUARTERS
                }
                with when(target.is_added):
                    for quarter, place in places.items():
                        place[column] = multiply_add(factor[quarter[0]], quarters[quarter], place[column])
                with otherwise():
                    for quarter, place in places.items():
                        place[column] = factor[quarter[0]] * quarters[quarter]
