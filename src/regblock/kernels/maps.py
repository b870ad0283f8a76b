"""Elementwise loops. Copies, broadcasts, casts and gathers are all formulas."""

from regblock.kernels.operands import Formula, Strided
from regblock.kernels.partition import positions, share, size_of, task_count
from regblock.lang import (
    Index,
    Pointer,
    Value,
    ceiling_divide,
    convert,
    kernel,
    machine,
    maximum,
    minimum,
    parallel,
    strips,
)

_COLUMN_UNIT = 64  # keeps two threads off one cache line


@kernel
def map_elements(shape: tuple[Index, ...], formula: Formula, destination: Strided) -> None:
    """`destination[position] = formula(position)`. Long rows are split too, when there are few of them."""
    rows, size = size_of(shape[:-1]), size_of(shape)
    tasks = task_count(size * len(formula.program.instructions), size)
    row_parts = maximum(minimum(tasks, rows), 1)
    column_parts = ceiling_divide(tasks, row_parts)
    parallel(row_parts * column_parts, 0, _map_part, row_parts, column_parts, shape, formula, destination)


def _map_part(
    task: Value,
    scratch: Pointer,
    row_parts: Index,
    column_parts: Index,
    shape: tuple[Index, ...],
    formula: Formula,
    destination: Strided,
) -> None:
    first_row, rows = share(task // column_parts, row_parts, size_of(shape[:-1]))
    first_column, columns = share(task % column_parts, column_parts, shape[-1], _COLUMN_UNIT)
    with positions(shape[:-1], first_row, rows) as row:
        source, target = formula.at((*row, first_column), 1), destination.at((*row, first_column), 1)
        with strips(columns, machine().lanes(formula.program.widest)) as column:
            target[column,] = source.evaluate((column,))


@kernel
def write_numbers(numbers: tuple[Index, ...], destination: Pointer) -> None:
    """Store extents as a small tensor."""
    for position, number in enumerate(numbers):
        destination[position] = convert(number, destination.dtype)
