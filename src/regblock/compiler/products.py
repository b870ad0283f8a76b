"""The graphs behind `matmul` and `pack`. Every extent and stride is symbolic, so each is compiled once."""

from regblock.dtypes import DType
from regblock.graph import build
from regblock.graph.arithmetic import Contract
from regblock.graph.core import Builder, Graph, Tensor, make
from regblock.graph.layout import Convert, Interpret, PanelLayout
from regblock.graph.sources import Input, given_extent


def _operand(name: str, rank: int, dtype: DType, strided: bool = True) -> Tensor:
    return make(Input(name, tuple(given_extent(name, axis).extent for axis in range(rank)), dtype, strided))


def pack_graph(dtype: DType) -> Graph:
    with Builder().active() as builder:
        matrix = _operand("b", 2, dtype)
        return builder.graph([matrix], [make(Convert(PanelLayout()), matrix)])


def product_graph(dtype: DType, rank: int, is_packed: bool, has_bias: bool, activation: str | None) -> Graph:
    """Its inputs are `a`; `b`, or its panels and an empty array of shape (K, N, 0); and a bias of the result's shape.

    The caller has already broadcast them.
    """
    with Builder().active() as builder:
        builder.constraints.origin = "matmul"
        inputs = [a := _operand("a", rank, dtype)]
        if is_packed:
            inputs += [_operand("panels", 3, dtype, strided=False), _operand("outline", 3, dtype)]
            b = make(Interpret(PanelLayout(), inputs[2].shape[:2]), inputs[1])
            message = "the left operand has {} columns, but the right {} rows"
            builder.constraints.require_equal(a.shape[1], b.shape[0], message)
            result = make(Contract(), a, b)
        else:
            inputs.append(b := _operand("b", rank, dtype))
            result = build.matmul(a, build.conform(b, (*a.shape[:-2], *b.shape[-2:]), "the right operand"))
        if has_bias:
            inputs.append(_operand("bias", rank, dtype))
            result = build.add(result, build.conform(inputs[-1], result.shape, "the bias"))
        if activation is not None:
            result = build.maximum(result, 0) if activation == "relu" else build.apply(activation, result)
        return builder.graph(inputs, [result])
