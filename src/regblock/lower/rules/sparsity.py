"""Chooses the product that skips zeros, where a ReLU makes many of them likely."""

from typing import Any

from regblock.decisions import chose
from regblock.graph.core import Tensor
from regblock.graph.layout import Convert, PanelLayout
from regblock.graph.sources import known
from regblock.kernels.gemm import gemm
from regblock.kernels.sparse import sparse_gemm
from regblock.lower.lowering import Lowering
from regblock.passes.zeros import may_skip_zeros
from regblock.shapes import strides


def product_kernel(lowering: Lowering, tensor: Tensor) -> tuple[Any, ...]:
    """The kernel for a product, followed by the arguments that it takes before those of `gemm`."""
    left, right = tensor.inputs
    weights = known(right.inputs[0]) if right.operation == Convert(PanelLayout()) else None
    if not lowering.machine.sparse_percentage or weights is None or left.rank != 2 or not may_skip_zeros(left, weights):
        return (gemm,)
    chose("zero skipping", tensor.origin, "its left operand comes from a ReLU; each request's data decides")
    source = lowering.strided(left)
    shape = strides.coalesce(source.shape, [source.strides])
    return sparse_gemm, shape, source.reshaped(shape)
