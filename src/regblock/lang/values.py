"""Values of the kernel language. Python's operators on them append statements to the function being traced.

A value is a scalar, or a vector under a span. Scalars and Python numbers mix freely with vectors. Element types
never mix: `convert` is explicit. Integers wrap, and `//` and `%` truncate as C's do.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from regblock.dtypes import DType
from regblock.lang.ir import TRACE, Address, Function, Span, Statement, Type


class Value:
    __slots__ = ("function", "span", "type")

    def __init__(self, type: Type, span: Span | None = None) -> None:
        self.type, self.span = type, span
        self.function: Function | None = TRACE.get().function

    @property
    def dtype(self) -> DType:
        dtype = self.type.element if isinstance(self.type, Address) else self.type
        assert isinstance(dtype, DType), "an opaque value has no element type"
        return dtype

    def operand(self) -> Value:
        """What stands for this value in a statement."""
        if self.function is not None and self.function is not TRACE.get().function:
            raise TypeError(f"a value of {self.function.name} was captured by another kernel; pass it as an argument")
        return self

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until run time; use when() or select()")

    def __add__(self, other: Number) -> Value:
        if isinstance(other, Ramp):
            return other + self
        return self if _is(other, 0) else operate("add", self, other)

    def __mul__(self, other: Number) -> Value:
        if isinstance(other, Ramp):
            return other * self
        return self if _is(other, 1) else operate("multiply", self, other)

    def __radd__(self, other: Number) -> Value:
        return self + other

    def __rmul__(self, other: Number) -> Value:
        return self * other

    def __sub__(self, other: Number) -> Value:
        return self if _is(other, 0) else operate("subtract", self, other)

    def __rsub__(self, other: Number) -> Value:
        return operate("subtract", other, self)

    def __truediv__(self, other: Number) -> Value:
        return operate("divide", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return operate("divide", other, self)

    def __floordiv__(self, other: Index) -> Value:
        return self if _is(other, 1) else operate("divide", self, other)

    def __rfloordiv__(self, other: Index) -> Value:
        return operate("divide", other, self)

    def __mod__(self, other: Index) -> Value:
        return operate("remainder", self, other)

    def __rmod__(self, other: Index) -> Value:
        return operate("remainder", other, self)

    def __neg__(self) -> Value:
        return operate("negate", self)

    def __lt__(self, other: Number) -> Value:
        return operate("less", self, other, result=DType.bool)

    def __le__(self, other: Number) -> Value:
        return operate("less_equal", self, other, result=DType.bool)

    def __gt__(self, other: Number) -> Value:
        return operate("less", other, self, result=DType.bool)

    def __ge__(self, other: Number) -> Value:
        return operate("less_equal", other, self, result=DType.bool)

    def __and__(self, other: Index) -> Value:
        return _logical(self, other, "and")

    def __or__(self, other: Index) -> Value:
        return _logical(self, other, "or")

    def __xor__(self, other: Index) -> Value:
        return operate("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is DType.bool else -1)

    def __lshift__(self, other: Index) -> Value:
        return operate("shift_left", self, other)

    def __rshift__(self, other: Index) -> Value:
        return operate("shift_right", self, other)


class Literal(Value):
    """A constant with a type. Passed to a kernel, it is a run-time argument, where a Python number specialises."""

    __slots__ = ("number",)

    def __init__(self, number: float, dtype: DType = DType.int64) -> None:
        self.type, self.span, self.function, self.number = dtype, None, None, number


class Ramp(Value):
    """The indices `start + lane * step`. They stay in this form so that memory access can be contiguous or strided."""

    __slots__ = ("start", "step")
    span: Span

    def __init__(self, start: Index, step: Index, span: Span) -> None:
        super().__init__(DType.int64, span)
        self.start, self.step = start, step

    def operand(self) -> Value:
        return emit("lane_numbers", DType.int64, (), self.span) * self.step + self.start

    def __add__(self, other: Any) -> Value:
        if isinstance(other, Ramp):
            return Ramp(self.start + other.start, self.step + other.step, narrowest(self, other) or self.span)
        return Ramp(self.start + other, self.step, self.span) if _is_uniform(other) else operate("add", self, other)

    def __mul__(self, other: Any) -> Value:
        if _is_uniform(other):
            return Ramp(scaled(self.start, other), scaled(self.step, other), self.span)
        return operate("multiply", self, other)


Index: TypeAlias = int | Value
Number: TypeAlias = float | Value
Condition: TypeAlias = bool | Value


def _is(number: Number, constant: int) -> bool:
    return type(number) is int and number == constant


def _logical(value: Value, other: Index, operation: str) -> Value:
    """A plain True or False folds, so that `when` can drop code that would never run."""
    if isinstance(other, bool) and value.span is None:
        return value if other == (operation == "and") else Literal(other, DType.bool)
    return operate(operation, value, other)


def _is_uniform(number: Number) -> bool:
    return not isinstance(number, Value) or number.span is None


def scaled(index: Index, stride: Index) -> Index:
    """`index * stride`, which is a plain 0 if either is: a broadcast operand is then loaded as a scalar."""
    return 0 if _is(index, 0) or _is(stride, 0) else index * stride


def typed(number: Number, dtype: DType) -> Value:
    if not isinstance(number, Value):
        return Literal(number, dtype)
    if number.type != dtype:
        raise TypeError(f"expected a {dtype} value, not {number.type}")
    return number


def dynamic(index: Index) -> Value:
    """The index as a run-time argument, so that a kernel is not specialised on it."""
    return typed(index, DType.int64)


def narrowest(*values: Value) -> Span | None:
    """The span of an operation on `values`: the one partial span among them, if there is one."""
    spans = {value.span for value in values if value.span is not None}
    partial = [span for span in spans if span.count is not None]
    if len(partial) > 1 or len({span.lanes for span in spans}) > 1:
        raise TypeError("vectors of different spans were mixed")
    return partial[0] if partial else next(iter(spans), None)


def perform(operation: str, operands: tuple[Value, ...], span: Span | None = None, detail: Any = None) -> Statement:
    """Append a statement that has no result."""
    statement = Statement(operation, None, tuple([value.operand() for value in operands]), span, detail)
    TRACE.get().block.append(statement)
    return statement


def emit(operation: str, type: Type, operands: tuple[Value, ...], span: Span | None, detail: Any = None) -> Value:
    """Append a statement whose result is a vector under `span`, or a scalar."""
    result = perform(operation, operands, span, detail).result = Value(type, span)
    return result


def operate(operation: str, *numbers: Number, result: DType | None = None) -> Value:
    """A lane-wise operation on operands of one type."""
    dtype = next(number.dtype for number in numbers if isinstance(number, Value))
    operands = tuple(typed(number, dtype) for number in numbers)
    return emit(operation, result or dtype, operands, narrowest(*operands))
