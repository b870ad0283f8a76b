"""Marks the products whose constant weights allow fewer multiplications: by skipping zeros, or by Strassen's method.

The second adds rows and columns of the weights to their neighbours, so a small one takes on a large one's rounding
errors, and a zero stops shielding a result from its input. Trained dense layers have neither.
"""

import numpy as np

from regblock.decisions import declined
from regblock.dtypes import Array, DType
from regblock.graph.arithmetic import Contract
from regblock.graph.core import Tensor, make
from regblock.graph.sources import Constant
from regblock.passes.sharing import once_for_each
from regblock.passes.zeros import may_skip_zeros

_LEAST_EXTENT = 192  # below this, the sums cost what they save
_MOST_SPREAD, _MOST_COMBINED_SPREAD = 64, 256  # of the norms of the rows and of the columns
_LARGEST_NORM = 2.0**32
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 1e-3, 0.05  # beside a typical weight; and the share of such weights
_SAMPLES = 2**12


def mark(skips_zeros: bool, mixes_rows: bool, tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.operation, Contract) or tensor.rank != 2 or tensor.dtype is not DType.float32:
        return None
    left, right = tensor.inputs
    if not isinstance(right.operation, Constant) or right.dtype is not DType.float32:
        return None
    weights = right.operation.array
    if skips_zeros and may_skip_zeros(left, weights):
        return make(Contract("zeros"), left, right)
    if not mixes_rows or min(weights.shape) < _LEAST_EXTENT or weights.shape[0] % 4:
        return None
    if reason := _imbalance(right.operation):
        declined("Strassen's method", tensor.origin, reason)
        return None
    return make(Contract("strassen"), left, right)


@once_for_each
def _imbalance(source: Constant) -> str | None:
    """What rules a matrix out, if anything does."""
    weights: Array = source.array
    with np.errstate(all="ignore"):
        norms = [np.sqrt(np.einsum(f"kn,kn->{axis}", weights, weights)) for axis in "kn"]
        spreads = [each.max() / each.min() for each in norms]
    if not (max(spreads) <= _MOST_SPREAD and spreads[0] * spreads[1] <= _MOST_COMBINED_SPREAD):
        return f"the norms of its weights' rows differ {spreads[0]:.3g}-fold, and the columns' {spreads[1]:.3g}-fold"
    if norms[0].max() > _LARGEST_NORM:
        return "its weights are so large that their sums could overflow"
    sample = weights.flat[np.random.default_rng(0).integers(0, weights.size, _SAMPLES)]
    if np.mean(np.abs(sample) < _NEGLIGIBLE * norms[0].mean() / np.sqrt(weights.shape[1])) > _MOST_NEGLIGIBLE:
        return "many of its weights are zero, or nearly"
    return None
