"""Dividing an index space among tasks, and walking a task's part of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import overload

from regblock.dtypes import DType
from regblock.lang import (
    Condition,
    Index,
    Value,
    ceiling_divide,
    equal,
    index_variable,
    loop,
    machine,
    maximum,
    minimum,
    round_up,
    select,
    strips,
    thread_count,
    whole,
)

# Waking another core costs about as much as this many simple operations on one element each.
TASK_OPERATIONS = 2**14
# With several tasks each, threads that finish early can take over from one that was slowed down.
TASKS_PER_THREAD = 4


def size_of(shape: Sequence[Index]) -> Index:
    return math.prod(shape)


def task_count(operations: Index, most: Index, per_thread: int = TASKS_PER_THREAD) -> Value:
    """How many tasks are worth making: a multiple of the threads if there is enough work, and never above `most`."""
    threads = thread_count()
    affordable = maximum(operations // TASK_OPERATIONS, 1)
    wanted = select(threads > affordable, affordable, minimum(affordable // threads, per_thread) * threads)
    return minimum(select(threads > 1, wanted, 1), most)


def share(part: Index, parts: Index, total: Index, unit: Index = 1) -> tuple[Index, Index]:
    """The start and length of one of `parts` nearly equal parts of `total`. Each starts at a multiple of `unit`."""
    units = (total + (unit - 1)) // unit
    start = part * units // parts * unit
    return start, minimum((part + 1) * units // parts * unit, total) - start


@overload
def balanced(total: int, most: int) -> int: ...
@overload
def balanced(total: Index, most: Index, unit: Index = 1) -> Index: ...
def balanced(total: Index, most: Index, unit: Index = 1) -> Index:
    """The size of the fewest equal blocks, none much above `most`."""
    return round_up(ceiling_divide(maximum(total, 1), maximum(ceiling_divide(total, most), 1)), unit)


def unravel(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The row-major position of element `flat`, which must exist."""
    position: list[Index] = []
    for extent in reversed(shape[1:]):
        extent = maximum(extent, 1)
        position.append(flat % extent)
        flat = flat // extent
    return (flat, *reversed(position)) if shape else ()


def in_long_strips(count: Index, dtype: DType, visit: Callable[[Value], None], is_long: bool = True) -> None:
    """As `strips`. If the body `is_long`, a chain of dependent operations, more lanes at once hide its latency.

    Where lanes are fixed, short vectors take the rest, since partial ones are slow, above all to load after a store.
    """
    lanes = machine().long_lanes(dtype) if is_long else machine().lanes(dtype)
    done: Index = 0
    if (width := lanes.static_count) is not None and lanes != machine().short_lanes(dtype):
        done, lanes, long = count // width * width, machine().short_lanes(dtype), lanes
        with loop(0, done, width) as start:
            visit(whole(long) + start)
    with strips(count - done, lanes) as i:
        visit(i + done)


@contextmanager
def positions(shape: Sequence[Index], start: Index, count: Index) -> Iterator[tuple[Index, ...]]:
    """Visit `count` row-major positions from element `start`. They are counted like an odometer, without dividing."""
    counters = [index_variable(index) for index in unravel(start, shape)]
    with loop(0, count):
        yield tuple(counter.get() for counter in counters)
        carry: Index = 1
        for axis in reversed(range(len(shape))):
            advanced = counters[axis].get() + carry
            wraps: Condition = axis > 0 and equal(advanced, shape[axis])
            counters[axis].set(select(wraps, 0, advanced))
            carry = select(wraps, 1, 0)
