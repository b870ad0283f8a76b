"""Sums, products, minima and maxima of a formula over its last axes. NaN propagates."""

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
    machine,
    minimum,
    parallel,
    select,
    splat,
    strips,
)

Shape = tuple[Index, ...]
_COLUMN_BLOCK = 256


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
        with positions(reduced[:-1], 0, size_of(reduced[:-1])) as outer, strips(reduced[-1], lanes) as inner:
            value = splat(formula.evaluate((*row, *outer, inner)), inner.span)
            total.include(value)
            if loses_nan:
                nans.include(select(is_nan(value), value, 0.0))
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
            total = Variable(splat(Literal(Running.identity(operation, dtype), dtype), Span(lanes)))
            with positions(reduced, 0, size_of(reduced)) as inner:
                value = splat(formula.evaluate((*row, column + start, *inner)), column.span)
                total.set(elementwise.apply(operation, dtype, [total.get(), value]))
            destination[(*row, column + start)] = total.get()
