"""The gates of RNN, GRU and LSTM cells, for one row of one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regblock.kernels import logistic, math
from regblock.kernels.operands import Strided
from regblock.lang import Index, Pointer, Value, absolute, loop, machine, multiply_add, select, strips

if TYPE_CHECKING:
    from regblock.graph.recurrent import Activation, Cell

_FUNCTIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "sigmoid": lambda x, alpha, beta: logistic.sigmoid(x),
    "tanh": lambda x, alpha, beta: math.quick_tanh(x),
    "relu": lambda x, alpha, beta: select(x < 0.0, 0.0, x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha, beta: select(x < 0.0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha, beta: select(x > alpha, x, 0.0),
    "scaledtanh": lambda x, alpha, beta: math.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: math.clamp(x * alpha + beta, 0.0, 1.0),
    "elu": lambda x, alpha, beta: select(x < 0.0, (math.exp(x) - 1.0) * alpha, x),
    "softsign": lambda x, alpha, beta: x / (absolute(x) + 1.0),
    "softplus": lambda x, alpha, beta: select(x < 0.0, 0.0, x) + math.log(math.exp(-absolute(x)) + 1.0),
}


@dataclass(frozen=True)
class Row:
    """The first three are (gate, unit): the hidden product, the input product with its bias, and an LSTM's peepholes
    or a GRU's candidate bias. The hidden state goes from `previous` to both `following` and `output`."""

    sums: Strided
    projected: Strided
    extra: Strided | None
    previous: Pointer
    following: Pointer
    cell: Pointer
    output: Pointer
    reset: Pointer

    def total(self, gate: Index, unit: Index) -> Value:
        return self.sums[gate, unit] + self.projected[gate, unit]


def _activate(function: Activation, x: Value, clip: float | None) -> Value:
    clipped = x if clip is None else math.clamp(x, -clip, clip)
    return _FUNCTIONS[function.name](clipped, function.alpha, function.beta)


def advance_row(cell: Cell, functions: Sequence[Activation], units: Index, row: Row) -> None:
    """Each pass over the row has short chains of dependent operations, so that neighbouring strips overlap."""
    lanes = machine().lanes(row.output.dtype)
    if (cell.kind == "LSTM" and not cell.has_peepholes) or cell.linear_before_reset:
        with loop(0, cell.gates - 1) as gate, strips(units, lanes) as unit:
            row.sums[gate, unit] = _activate(functions[0], row.total(gate, unit), cell.clip)
    if cell.kind == "LSTM":
        with strips(units, lanes) as unit:
            row.cell[unit] = _lstm_cell(cell, functions, row, unit)
    with strips(units, lanes) as unit:
        row.following[unit] = row.output[unit] = _HIDDEN[cell.kind](cell, functions, row, unit)


def reset_row(cell: Cell, functions: Sequence[Activation], units: Index, row: Row) -> None:
    """The first tick of a GRU that resets first. The update gate waits in the output, which no other task touches."""
    with strips(units, machine().lanes(row.output.dtype)) as unit:
        row.output[unit], reset = (_activate(functions[0], row.total(gate, unit), cell.clip) for gate in (0, 1))
        row.reset[unit] = reset * row.previous[unit]


def _lstm_gate(cell: Cell, function: Activation, row: Row, gate: int, unit: Index) -> Value:
    """Without peepholes, it has been computed already."""
    if row.extra is None:
        return row.sums[gate, unit]
    return _activate(function, row.total(gate, unit) + row.extra[gate, unit] * row.cell[unit], cell.clip)


def _lstm_cell(cell: Cell, functions: Sequence[Activation], row: Row, unit: Index) -> Value:
    admitted = _lstm_gate(cell, functions[0], row, 0, unit)
    kept = 1.0 - admitted if cell.input_forget else _lstm_gate(cell, functions[0], row, 2, unit)
    return multiply_add(kept, row.cell[unit], admitted * _activate(functions[1], row.total(3, unit), cell.clip))


def _lstm(cell: Cell, functions: Sequence[Activation], row: Row, unit: Index) -> Value:
    return _lstm_gate(cell, functions[0], row, 1, unit) * _activate(functions[2], row.cell[unit], None)


def _gru(cell: Cell, functions: Sequence[Activation], row: Row, unit: Index) -> Value:
    if row.extra is None:
        update, total = row.output[unit], row.total(2, unit)
    else:
        update = row.sums[0, unit]
        total = multiply_add(row.sums[1, unit], row.sums[2, unit] + row.extra[0, unit], row.projected[2, unit])
    return multiply_add(update, row.previous[unit], (1.0 - update) * _activate(functions[1], total, cell.clip))


def _rnn(cell: Cell, functions: Sequence[Activation], row: Row, unit: Index) -> Value:
    return _activate(functions[0], row.total(0, unit), cell.clip)


_HIDDEN = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
