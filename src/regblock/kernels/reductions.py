"""Sums, products, minima and maxima of a formula over its last axes. NaN propagates.

Long sums are taken a stretch at a time. One running total would soon be so large that it rounds its terms away.
"""

from regblock.kernels import elementwise
from regblock.kernels.operands import Formula, Strided
from regblock.kernels.partition import positions, share, size_of, task_count
from regblock.lang import (
    Index,
    Literal,
    Pointer,
    Running,
    Span,
    Value,
    Variable,
    ceiling_divide,
    is_nan,
    kernel,
    loop,
    machine,
    minimum,
    parallel,
    select,
    splat,
    strips,
)

Shape = tuple[Index, ...]
_COLUMN_BLOCK = 256
_ROW_STRETCH, _COLUMN_STRETCH = 4096, 1024


@kernel
def reduce_rows(operation: str, kept: Shape, reduced: Shape, formula: Formula, destination: Strided) -> None:
    """Vectors run along the last reduced axis. `formula` spans `kept + reduced`."""
    tasks = task_count(size_of(kept + reduced) * len(formula.program.instructions), size_of(kept))
    parallel(tasks, 0, _reduce_some_rows, tasks, operation, kept, reduced, formula, destination)


def _reduce_some_rows(
    task: Value,
    scratch: Pointer,
    tasks: Index,
    operation: str,
    kept: Shape,
    reduced: Shape,
    formula: Formula,
    destination: Strided,
) -> None:
    dtype, lanes = destination.pointer.dtype.arithmetic, machine().lanes(formula.program.widest)
    loses_nan = dtype.is_float and operation in ("minimum", "maximum")
    with positions(kept, *share(task, tasks, size_of(kept))) as row:
        total, nans = Running(operation, dtype, lanes), Running("add", dtype, lanes)
        with positions(reduced[:-1], 0, size_of(reduced[:-1])) as outer, loop(0, reduced[-1], _ROW_STRETCH) as start:
            stretch = Running(operation, dtype, lanes)
            with strips(minimum(reduced[-1] - start, _ROW_STRETCH), lanes) as inner:
                value = splat(formula.evaluate((*row, *outer, inner + start)), inner.span)
                stretch.include(value)
                if loses_nan:
                    nans.include(select(is_nan(value), value, 0.0))
            total.include(stretch.partial.get())
        destination[row] = total.result() + nans.result() if loses_nan else total.result()


@kernel
def reduce_columns(operation: str, kept: Shape, reduced: Shape, formula: Formula, destination: Strided) -> None:
    """Vectors run along the last kept axis, for when that is the contiguous one."""
    blocks = (*kept[:-1], ceiling_divide(kept[-1], _COLUMN_BLOCK))
    tasks = task_count(size_of(kept + reduced) * len(formula.program.instructions), size_of(blocks))
    parallel(tasks, 0, _reduce_some_columns, tasks, operation, kept[-1], blocks, reduced, formula, destination)


def _reduce_some_columns(
    task: Value,
    scratch: Pointer,
    tasks: Index,
    operation: str,
    columns: Index,
    blocks: Shape,
    reduced: Shape,
    formula: Formula,
    destination: Strided,
) -> None:
    dtype, lanes = destination.pointer.dtype.arithmetic, machine().lanes(formula.program.widest)
    with positions(blocks, *share(task, tasks, size_of(blocks))) as (*row, block):
        start = block * _COLUMN_BLOCK
        with strips(minimum(columns - start, _COLUMN_BLOCK), lanes) as column:
            identity = splat(Literal(Running.identity(operation, dtype), dtype), Span(lanes))
            total = Variable(identity)
            with loop(0, size_of(reduced), _COLUMN_STRETCH) as first:
                stretch = Variable(identity)
                with positions(reduced, first, minimum(size_of(reduced) - first, _COLUMN_STRETCH)) as inner:
                    value = splat(formula.evaluate((*row, column + start, *inner)), column.span)
                    stretch.set(elementwise.apply(operation, dtype, [stretch.get(), value]))
                total.set(elementwise.apply(operation, dtype, [total.get(), stretch.get()]))
            destination[(*row, column + start)] = total.get()
