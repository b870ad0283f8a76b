"""Finds the first tensor of a model that differs from what ONNX's reference evaluator gives."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from regblock.accuracy import element_errors
from regblock.dtypes import Array, DType
from regblock.errors import UnsupportedError
from regblock.executable import Executable
from regblock.frontend.loading import Model, all_nodes
from regblock.progress import stage
from regblock.runtime.device import Device
from regblock.source import Source

_RANDOM = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Difference:
    """`error` is relative to the reference's largest magnitude. It is None if no number can describe it."""

    tensor: str
    node: str
    operator: str
    problem: str
    error: float | None


@dataclass(frozen=True)
class Comparison:
    """`only_when_fused` says that the difference goes away when every tensor is stored."""

    outputs: int
    largest_error: float
    first_difference: Difference | None = None
    only_when_fused: bool = False
    random_outputs: Sequence[str] = ()


def compare(source: Source, device: Device, feed: Mapping[str, Array], tolerance: float) -> Comparison:
    """The model runs as users get it. Only if an output differs does it run again, with every tensor as an output."""
    model = source.model
    with stage("Running"):
        results = Executable(source, device, 0).run(feed)
    makers = {name: node for node in model.proto.graph.node for name in node.output if name}
    outputs, random = [each.name for each in source.outputs], _random_tensors(model)
    expected = _reference(model, list(dict.fromkeys([*makers, *outputs])), feed)
    checked = {name: array for name, array in zip(outputs, results, strict=True) if name not in random}
    if not checked:
        raise UnsupportedError("every output depends on random numbers, so there is nothing to compare")

    def differences(found: Mapping[str, Array]) -> tuple[list[Difference], float]:
        measured = {name: _measure(array, np.asarray(expected[name]), tolerance) for name, array in found.items()}
        nodes = {name: makers.get(name, onnx.NodeProto()) for name in measured}
        return [
            Difference(name, nodes[name].name, nodes[name].op_type, problem, error)
            for name, (problem, error) in measured.items()
            if problem
        ], max((error or 0.0 for _, error in measured.values()), default=0.0)

    wrong, largest = differences(checked)
    inner = wrong
    if wrong:
        names = [name for name in makers if name not in random and _is_tensor(expected[name])]
        with stage("Running with every tensor stored"):
            arrays = Executable(_exposing(source, model, names), device, 0).run(feed)
        inner, _ = differences(dict(zip(names, arrays, strict=True)))
    first = next(iter(inner or wrong), None)
    return Comparison(len(checked), largest, first, bool(wrong and not inner), [n for n in outputs if n in random])


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in DType.__members__


def _random_tensors(model: Model) -> set[str]:
    """Two engines draw different numbers, so nothing that depends on them can be compared."""
    found: set[str] = set()
    for node in model.proto.graph.node:
        inside = list(all_nodes([node]))
        if any(each.op_type.startswith(_RANDOM) or found.intersection(each.input) for each in inside):
            found.update(filter(None, node.output))
    return found


def _reference(model: Model, names: list[str], feed: Mapping[str, Array]) -> dict[str, Any]:
    try:
        with stage("Running the reference"), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return dict(zip(names, ReferenceEvaluator(model.whole_proto()).run(names, dict(feed)), strict=True))
    except Exception as error:  # it raises whatever NumPy does
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        raise UnsupportedError(f"ONNX's reference evaluator can't run this model: {reason}") from error


def _exposing(source: Source, model: Model, names: Sequence[str]) -> Source:
    proto = copy.deepcopy(model.proto)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    exposed = Model(proto, model.path, model.held)

    class Exposed(Source):
        def __init__(self) -> None:
            vars(self).update(vars(source), model=exposed, identity=(*source.identity, *names))

        def forget_model(self) -> None:
            """No file holds it."""

    return Exposed()


def _measure(actual: Array, expected: Array, tolerance: float) -> tuple[str, float | None]:
    """What is wrong, if anything, and the error."""
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)}, but the reference's is {list(expected.shape)}", None
    if not DType[actual.dtype.name].is_float:
        bad, error = actual != expected, None
    else:
        errors = element_errors(actual, expected)
        error = float(errors.max(initial=0))
        bad = (errors == error) & (error > max(tolerance, 8 * float(np.spacing(actual.dtype.type(1)))))
        error = error if np.isfinite(error) else None
    if not bad.any():
        return "", error
    place = np.unravel_index(bad.argmax(), bad.shape)
    return f"at {list(map(int, place))} it is {actual[place]}, but the reference has {expected[place]}", error
