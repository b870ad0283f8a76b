"""Chooses the product that skips zeros, where a ReLU makes many of them likely."""

from typing import Any

import numpy as np

from regblock.decisions import chose
from regblock.dtypes import DType
from regblock.graph.core import Tensor
from regblock.graph.layout import Convert, PanelLayout
from regblock.graph.movement import Concat, Reshape, View
from regblock.graph.rewrite import either_order, number
from regblock.graph.sources import known
from regblock.graph.windows import Unfold
from regblock.kernels.gemm import gemm
from regblock.kernels.sparse import sparse_gemm
from regblock.lower.lowering import Lowering
from regblock.shapes import strides

# Below these, finding the zeros costs about as much as skipping them saves.
_FEWEST_COLUMNS, _LEAST_DEPTH = 64, 64


def _is_rectified(tensor: Tensor) -> bool:
    while isinstance(tensor.operation, View | Reshape | Unfold | Concat):
        tensor = tensor.inputs[0]
    if any(number(limit) == 0 for _, limit in either_order(tensor, "maximum")):
        return True
    return any((number(limit) or 0) > 0 and _is_rectified(x) for x, limit in either_order(tensor, "minimum"))


def product_kernel(lowering: Lowering, tensor: Tensor) -> tuple[Any, ...]:
    """The kernel for a product, followed by the arguments that it takes before those of `gemm`."""
    left, right = tensor.inputs
    weights = known(right.inputs[0]) if right.operation == Convert(PanelLayout()) else None
    if not lowering.machine.sparse_percentage or weights is None or tensor.dtype is not DType.float32:
        return (gemm,)
    is_large = weights.ndim == 2 and len(weights) >= _LEAST_DEPTH and weights.shape[1] >= _FEWEST_COLUMNS
    if not (is_large and _is_rectified(left) and np.isfinite(weights).all()):
        return (gemm,)
    chose("zero skipping", tensor.origin, "its left operand comes from a ReLU; each request's data decides")
    source = lowering.strided(left)
    shape = strides.coalesce(source.shape, [source.strides])
    return sparse_gemm, shape, source.reshaped(shape)
