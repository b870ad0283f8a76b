"""Applies the operators of ONNX nodes, and names the node in whatever goes wrong."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import onnx

from regblock.discovery import import_all
from regblock.errors import ModelError, UnsupportedError
from regblock.frontend.loading import Model, all_nodes
from regblock.frontend.registry import OPERATORS
from regblock.graph.core import Tensor, constraints

OLDEST_OPSET = 7
import_all("regblock.frontend.operators")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: Model) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in model.proto.opset_import}


def refuse_unsupported(model: Model) -> None:
    """Lists every operator that is missing, so that a user learns of them all at once."""
    opset, newest = _opsets(model).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(f"the model uses opset {opset}; opsets {OLDEST_OPSET} to {newest} are supported")
    used = {(_domain(node.domain), node.op_type) for node in all_nodes(model.proto.graph.node)}
    if missing := sorted(f"{domain}.{name}".lstrip(".") for domain, name in used - OPERATORS.keys()):
        raise UnsupportedError(f"the model uses operators that regblock doesn't support: {', '.join(missing)}")


@functools.cache
def _default_attributes(name: str, opset: int, domain: str) -> tuple[onnx.AttributeProto, ...]:
    if domain:
        return ()
    try:
        schema = onnx.defs.get_schema(name, opset)
    except onnx.defs.SchemaError:
        raise ModelError(f"opset {opset} has no such operator") from None
    return tuple(each.default_value for each in schema.attributes.values() if each.default_value.type)


@functools.cache
def _signature(definition: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(definition)


class Scope:
    """The values that nodes may read, by name."""

    def __init__(self, model: Model, values: dict[str, Tensor]) -> None:
        self.model, self.values, self.opsets = model, values, _opsets(model)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.values:
            raise ModelError(f"nothing defines the value {name!r} before it is read")
        return self.values[name]

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            label = f"node {node.name!r}" if node.name else f"the node that makes {next(iter(node.output), '')!r}"
            origin = constraints().origin = f"{label} ({node.op_type})"
            try:
                self._apply(node)
            except ModelError as error:
                raise type(error)(f"{origin}: {error}") from None
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                given = ", ".join(f"{x.dtype}{list(x.shape)}" for name in node.input if (x := self.values.get(name)))
                raise ModelError(f"{origin}: its attributes or inputs ({given}) are not valid: {error}") from error

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode() for text in value]
        if attribute.type == onnx.AttributeProto.STRING:
            return value.decode()
        return self.model.array(value) if attribute.type == onnx.AttributeProto.TENSOR else value

    def _apply(self, node: onnx.NodeProto) -> None:
        domain = _domain(node.domain)
        definition, opset = OPERATORS[domain, node.op_type], self.opsets.get(domain, 1)
        parameters = _signature(definition).parameters
        defaults = _default_attributes(node.op_type, opset, domain)
        keywords = {each.name: self._attribute(each) for each in (*defaults, *node.attribute)}
        if unknown := sorted(keywords.keys() - parameters.keys()):
            raise UnsupportedError(f"the attribute {', '.join(unknown)} is not supported")
        keywords |= {
            name: value for name, value in {"opset": opset, "outputs": len(node.output)}.items() if name in parameters
        }
        inputs = [self[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        result = definition(*inputs, **keywords)
        results = [result] if isinstance(result, Tensor) else list(result)
        for position, name in enumerate(node.output):
            if name and (position >= len(results) or results[position] is None):
                raise UnsupportedError(f"output {position} is not supported")
        self.values |= {name: tensor for name, tensor in zip(node.output, results, strict=False) if name and tensor}
