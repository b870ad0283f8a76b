"""Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import onnx

from regblock.dtypes import DType
from regblock.errors import ModelError, UnsupportedError
from regblock.frontend.containers import Growing, Tensors, Value, readable, stack
from regblock.frontend.operators.branches import scalar
from regblock.frontend.registry import operator
from regblock.graph import build
from regblock.graph.core import Tensor, constraints
from regblock.graph.movement import uniform
from regblock.graph.nesting import Nest, repeat
from regblock.graph.sources import constant
from regblock.shapes import extents
from regblock.shapes.polynomial import Extent

if TYPE_CHECKING:
    from regblock.frontend.nodes import Scope

# A loop that carries sequences is unrolled if it is short. Any loop is, up to a point, if it can't stay a loop.
_SHORT_LOOP, _LONGEST_UNROLLED = 32, 1024


@operator("Loop")
def loop(
    count: Tensor | None = None, flag: Tensor | None = None, *initial: Value, body: onnx.GraphProto, scope: Scope
) -> list[Value]:
    trips: Extent = extents.LARGEST_EXTENT
    if count is not None:
        clamped = build.minimum(build.maximum(scalar(count, DType.int64, "the trip count"), 0), trips)
        (trips,) = build.to_extents(clamped, (0, extents.LARGEST_EXTENT))
    if len(body.output) <= len(initial):
        raise ModelError(f"the body gives {len(body.output)} outputs, but carries {len(initial) + 1} values")
    runner = _Loop(scope, body, trips, scalar(flag or constant(True), DType.bool, "the condition"), initial)
    prefers_unrolled = runner.can_unroll(_SHORT_LOOP) and not all(isinstance(each, Tensor) for each in initial)
    if not runner.can_unroll(_LONGEST_UNROLLED):
        return runner.rolled()
    first, second = (runner.unrolled, runner.rolled) if prefers_unrolled else (runner.rolled, runner.unrolled)
    with suppress(UnsupportedError):
        if prefers_unrolled:  # a trial, since a failure half way would leave guards of iterations that may not run
            with Nest().builder.active():
                first()
        return first()
    return second()


class _Loop:
    def __init__(self, scope: Scope, body: onnx.GraphProto, trips: Extent, flag: Tensor, initial: Sequence[Value]):
        self.scope, self.body, self.trips, self.flag, self.initial = scope, body, trips, flag, initial

    def can_unroll(self, most: int) -> bool:
        return isinstance(self.trips, int) and 0 < self.trips <= most and uniform(self.flag) is True

    def step(
        self, iteration: Extent, flag: Tensor, values: Sequence[Value]
    ) -> tuple[Tensor, list[Value], list[Tensor]]:
        """Gives the next flag, the next values and the scan outputs."""
        given = [build.as_tensor(iteration, DType.int64), flag]
        for index, declared in enumerate(self.body.input[:2]):  # some exporters make them vectors of one
            given[index] = build.reshape(given[index], (1,) * len(declared.type.tensor_type.shape.dim))
        following, *results = self.scope.run_graph(self.body, [*given, *values])
        scanned = [each for each in results[len(values) :] if isinstance(each, Tensor)]
        if not isinstance(following, Tensor) or len(values) + len(scanned) != len(results):
            raise ModelError("the condition and the scan outputs must be tensors")
        return scalar(following, DType.bool, "the condition"), results[: len(values)], scanned

    def unrolled(self) -> list[Value]:
        assert isinstance(self.trips, int)
        flag, values, rows = self.flag, list(self.initial), list[list[Tensor]]()
        while len(rows) < self.trips and (goes_on := uniform(flag)) is not False:
            if goes_on is not True:
                raise UnsupportedError(
                    "a loop that may stop early can't change the rank of what it carries, decide an axis by it, "
                    "or do more to a sequence than append"
                )
            flag, values, scanned = self.step(len(rows), flag, values)
            rows.append(scanned)
        return [*values, *map(stack, zip(*rows, strict=True))]

    def rolled(self) -> list[Value]:
        """What the body appends to a carried sequence is a scan output."""
        tensors = {index: each for index, each in enumerate(self.initial) if isinstance(each, Tensor)}
        growing = {index: Growing(object()) for index in range(len(self.initial)) if index not in tensors}
        if not all(isinstance(self.initial[index], Tensors) for index in growing):
            raise UnsupportedError("a loop of unknown length can't carry an optional, or an outer loop's sequence")

        def step(iteration: Extent, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given: dict[int, Value] = {**dict(zip(tensors, carried[1:], strict=True)), **growing}
            flag, values, scanned = self.step(iteration, carried[0], [given[index] for index in sorted(given)])
            following = [each for index in tensors if isinstance(each := values[index], Tensor)]
            if len(following) != len(tensors):
                raise UnsupportedError("a carried tensor becomes a sequence or an empty optional")
            return [flag, *following], [*(_added(values[index], own) for index, own in growing.items()), *scanned]

        (_, *final), stacked = repeat(self.trips, [self.flag, *tensors.values()], step)
        results: dict[int, Value] = dict(zip(tensors, final, strict=True))
        for index, added in zip(growing, stacked, strict=False):
            earlier, whole = (
                readable(self.initial[index]),
                build.reshape(added, (added.shape[0] * added.shape[1], *added.shape[2:])),
            )
            results[index] = Tensors.unstacking(
                whole if earlier.length == 0 else build.concat([earlier.stacked(), whole], 0)
            )
        return [*(results[index] for index in sorted(results)), *stacked[len(growing) :]]


def _added(value: Value, own: Growing) -> Tensor:
    if not isinstance(value, Growing) or value.identity is not own.identity or not value.added:
        raise UnsupportedError("a loop of unknown length must append to each sequence that it carries")
    return stack(value.added)


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
    scope: Scope,
) -> list[Tensor]:
    def run(values: Sequence[Tensor]) -> list[Tensor]:
        states = len(values) - num_scan_inputs
        if not 0 <= states < len(values):
            raise ModelError(f"it has {len(values)} inputs, so it can't scan {num_scan_inputs}")
        sources = [
            _oriented(
                build.move_axis(each, _entry(scan_input_axes, index), 0), scan_input_directions or directions, index
            )
            for index, each in enumerate(values[states:])
        ]
        final, stacked = _along_first_axis(values[:states], sources, lambda given: scope.run_tensors(body, given))
        return final + [
            build.move_axis(_oriented(each, scan_output_directions, index), 0, _entry(scan_output_axes, index))
            for index, each in enumerate(stacked)
        ]

    if opset >= 9:
        return run(inputs)
    if inputs[0] is not None:
        raise UnsupportedError("sequence lengths are not supported; convert the model to opset 9 or later")
    return _along_first_axis((), inputs[1:], run)[1]  # every input and output has a batch axis


def _entry(values: Sequence[int], index: int) -> int:
    return values[index] if values else 0


def _oriented(x: Tensor, directions: Sequence[int], index: int) -> Tensor:
    return build.slice_axis(x, 0, x.shape[0] - 1, x.shape[0], -1) if _entry(directions, index) else x


def _along_first_axis(
    states: Sequence[Tensor], sources: Sequence[Tensor], function: Callable[[Sequence[Tensor]], list[Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    """`function` takes the states and a slice of each source, and gives the next states and what to stack."""
    trips = sources[0].shape[0]
    for each in sources[1:]:
        constraints().require_equal(trips, each.shape[0], "one scanned input has {} steps, but another {}")

    def step(iteration: Extent, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = function([*carried[1:], *(Tensors.unstacking(each).at(iteration) for each in sources)])
        return [carried[0], *results[: len(states)]], results[len(states) :]

    (_, *final), stacked = repeat(trips, [constant(True), *states], step)
    return final, stacked
