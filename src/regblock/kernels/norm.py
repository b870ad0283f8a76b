"""Layer norm and RMS norm along the last axis. The scale and bias are the epilogue's."""

from regblock.kernels.operands import Sink, Strided
from regblock.kernels.partition import positions, share, size_of, task_count
from regblock.lang import (
    Index,
    Number,
    Pointer,
    Running,
    Value,
    convert,
    kernel,
    machine,
    minimum,
    parallel,
    splat,
    square_root,
    strips,
)

_OPERATIONS_PER_ELEMENT = 8


@kernel
def normalize(shape: tuple[Index, ...], source: Strided, centre: bool, epsilon: float, sink: Sink) -> None:
    tasks = task_count(size_of(shape) * _OPERATIONS_PER_ELEMENT, minimum(size_of(shape[:-1]), size_of(shape)))
    parallel(tasks, 0, _normalize_rows, tasks, shape, source, centre, epsilon, sink)


def _normalize_rows(
    task: Value,
    scratch: Pointer,
    tasks: Index,
    shape: tuple[Index, ...],
    source: Strided,
    centre: bool,
    epsilon: float,
    sink: Sink,
) -> None:
    """The variance is taken about the mean, and the mean about the first element, so a constant row gives exactly 0."""
    dtype, count = source.pointer.dtype.arithmetic, shape[-1]
    lanes = machine().lanes(dtype)
    with positions(shape[:-1], *share(task, tasks, size_of(shape[:-1]))) as row:
        mean: Number = 0
        if centre:
            origin, total = source[(*row, 0)], Running("add", dtype, lanes)
            with strips(count, lanes) as i:
                total.include(splat(source[(*row, i)], i.span) - origin)
            mean = origin + total.result() / convert(count, dtype)
        squares = Running("add", dtype, lanes)
        with strips(count, lanes) as i:
            deviation = splat(source[(*row, i)], i.span) - mean
            squares.include(deviation * deviation)
        scale = 1.0 / square_root(squares.result() / convert(count, dtype) + epsilon)
        with strips(count, lanes) as i:
            sink.write((*row, i), (source[(*row, i)] - mean) * scale)
