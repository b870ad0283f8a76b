"""Softmax along the last axis."""

from collections.abc import Callable

from regblock.kernels.math import exp_of_nonpositive
from regblock.kernels.operands import Sink, Strided
from regblock.kernels.partition import positions, share, size_of, task_count
from regblock.lang import Index, Pointer, Ramp, Running, Value, kernel, machine, parallel, splat, strips

_OPERATIONS_PER_ELEMENT = 16


def exponentiate_row(logit: Callable[[Ramp], Value], weights: Pointer, count: Index) -> Value:
    """Write `exp(logit - peak)` to `weights`, and return their sum. The logits may be read from `weights`."""
    lanes = machine().lanes(weights.dtype)
    peak, total = Running("maximum", weights.dtype, lanes), Running("add", weights.dtype, lanes)
    with strips(count, lanes) as i:
        weights[i] = value = splat(logit(i), i.span)
        peak.include(value)
    top = peak.result()
    with strips(count, lanes) as i:
        weights[i] = weight = exp_of_nonpositive(weights[i] - top)
        total.include(weight)
    return total.result()


@kernel
def softmax(shape: tuple[Index, ...], source: Strided, sink: Sink) -> None:
    tasks = task_count(size_of(shape) * _OPERATIONS_PER_ELEMENT, size_of(shape[:-1]))
    parallel(tasks, shape[-1] * source.pointer.dtype.arithmetic.size, _softmax_rows, tasks, shape, source, sink)


def _softmax_rows(
    task: Value, scratch: Pointer, tasks: Index, shape: tuple[Index, ...], source: Strided, sink: Sink
) -> None:
    weights = scratch.cast(source.pointer.dtype.arithmetic)
    with positions(shape[:-1], *share(task, tasks, size_of(shape[:-1]))) as row:
        scale = 1.0 / exponentiate_row(lambda i: source[(*row, i)], weights, shape[-1])
        with strips(shape[-1], machine().lanes(weights.dtype)) as i:
            sink.write((*row, i), weights[i] * scale)
