"""Run-time control flow, spans and carried values. Python's own loops and branches run at trace time, and unroll."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

from regblock.dtypes import DType
from regblock.lang.ir import TRACE, Address, Lanes, Span, Statement
from regblock.lang.memory import Pointer, local
from regblock.lang.operations import across_lanes, maximum, minimum, padded, splat
from regblock.lang.values import Condition, Index, Literal, Ramp, Value, narrowest, perform, typed

Held = TypeVar("Held", bound=Value)


@contextmanager
def _inside(statement: Statement) -> Iterator[None]:
    trace = TRACE.get()
    outer, trace.block = trace.block, []
    statement.body = trace.block
    yield
    trace.block = outer


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Like `range`, with a positive step. The C compiler never unrolls it."""
    statement = perform("loop", tuple(typed(bound, DType.int64) for bound in (start, stop, step)))
    statement.result = counter = Value(DType.int64)
    with _inside(statement):
        yield counter


def forever() -> AbstractContextManager[None]:
    """Repeats until `leave_loop`."""
    return _inside(perform("forever", ()))


def leave_loop() -> None:
    perform("leave_loop", ())


def leave_kernel() -> None:
    perform("leave_kernel", ())


def when(condition: Condition) -> AbstractContextManager[None]:
    """The body is traced even if the condition is a plain False, and is then dropped."""
    return _inside(perform("when", (typed(condition, DType.bool),)))


def otherwise() -> AbstractContextManager[None]:
    """Directly follows a `when`."""
    statement = TRACE.get().block[-1]
    assert statement.operation == "when"
    statement.detail = Statement("otherwise")
    return _inside(statement.detail)


def lane_count(lanes: Lanes) -> Index:
    if lanes.static_count is not None:
        return lanes.static_count
    result = perform("lane_count", (), Span(lanes)).result = Value(DType.int64)
    return result


def whole(lanes: Lanes) -> Ramp:
    """The indices of all lanes, from 0."""
    return Ramp(0, 1, Span(lanes))


def first(count: Index, lanes: Lanes) -> Ramp:
    """Exactly the first `count` indices: none if it is negative, and all if there are fewer lanes.

    The clamp comes before the hardware sees the count, since RVV may grant fewer lanes than it has when asked for more.
    """
    active = minimum(maximum(count, 0), lane_count(lanes))
    return whole(lanes) if active is lanes.static_count else Ramp(0, 1, Span(lanes, typed(active, DType.int64)))


@contextmanager
def strips(count: Index, lanes: Lanes) -> Iterator[Ramp]:
    """Visit the indices below `count`, a vector at a time. The hardware chooses how many each strip holds."""
    span = Span(lanes, Value(DType.int64))
    statement = perform("strips", (typed(count, DType.int64),), span)
    statement.result = Value(DType.int64)
    with _inside(statement):
        yield Ramp(statement.result, 1, span)


def _like(value: Held) -> Held:
    return Pointer(value.dtype) if isinstance(value.type, Address) else Value(value.type, value.span)  # type: ignore[return-value]


class Variable(Generic[Held]):
    """A value carried across iterations or branches. A vector keeps the lanes outside the span of what it is given."""

    def __init__(self, initial: Held) -> None:
        self.storage = perform("variable", (initial,)).result = _like(initial)

    def get(self) -> Held:
        copy = perform("copy", (self.storage,)).result = _like(self.storage)
        return copy

    def set(self, value: Held | int) -> None:
        new: Value = value if isinstance(value, Value) else Literal(value, self.storage.dtype)
        if self.storage.span:
            new = padded(splat(new, self.storage.span), self.storage)
        if new.type != self.storage.type:
            raise TypeError(f"a variable of type {self.storage.type} was given a {new.type}")
        perform("assign", (self.storage, new))


def index_variable(initial: Index) -> Variable[Value]:
    return Variable(typed(initial, DType.int64))


class Running:
    """The "add", "multiply", "minimum" or "maximum" of everything included, kept lane by lane until it is asked for."""

    def __init__(self, operation: str, dtype: DType, lanes: Lanes) -> None:
        self.operation, self.lanes, self.start = operation, lanes, Literal(self.identity(operation, dtype), dtype)
        self.partial = Variable(splat(self.start, Span(lanes)))

    @staticmethod
    def identity(operation: str, dtype: DType) -> float:
        lowest, highest = dtype.limits
        return {"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest}[operation]

    def _combine(self, a: Value, b: Value) -> Value:
        functions: dict[str, Callable[[Value, Value], Value]]
        functions = {"add": Value.__add__, "multiply": Value.__mul__, "minimum": minimum, "maximum": maximum}
        return functions[self.operation](a, b)

    def include(self, value: Value) -> None:
        assert value.span is not None, "a scalar has no span to say how many times it counts"
        self.partial.set(self._combine(value, self.partial.get()))

    def result(self) -> Value:
        if self.operation != "multiply":
            return across_lanes(self.operation, self.partial.get())
        total, factors = Variable[Value](self.start), _spill(self.partial.get(), self.lanes)
        with loop(0, lane_count(self.lanes)) as lane:
            total.set(total.get() * factors[lane])
        return total.get()


def _spill(value: Value, lanes: Lanes) -> Pointer:
    memory = local(value.dtype, lane_count(lanes))
    memory[Ramp(0, 1, value.span or Span(lanes))] = value
    return memory


def lane_by_lane(function: Callable[..., Value], *values: Value) -> Value:
    """Apply a function of scalars to each active lane. The result has the first value's type."""
    span = narrowest(*values)
    if span is None:
        return function(*values)
    arrays = [_spill(value, span.lanes) for value in values]
    with loop(0, lane_count(span.lanes) if span.count is None else span.count) as lane:
        arrays[0][lane] = function(*(array[lane] for array in arrays))
    return arrays[0][Ramp(0, 1, span)]
