"""Chooses layouts, by inserting conversions."""

from regblock.graph.arithmetic import Contract
from regblock.graph.core import Tensor, make
from regblock.graph.layout import Convert, PanelLayout
from regblock.graph.sources import Constant


def pack_weights(tensor: Tensor) -> Tensor | None:
    """A constant right operand is packed once. Any other is packed inside the product, a cache block at a time."""
    if isinstance(tensor.operation, Contract) and isinstance(tensor.inputs[1].operation, Constant):
        return make(tensor.operation, tensor.inputs[0], make(Convert(PanelLayout()), tensor.inputs[1]))
    return None
