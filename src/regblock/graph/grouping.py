"""Puts the operands of a product into the groups that a narrow instruction takes."""

from collections.abc import Iterable, Sequence
from functools import reduce

from regblock.dtypes import DType, Product
from regblock.graph import build
from regblock.graph.core import Tensor, make
from regblock.graph.layout import Convert, PanelLayout
from regblock.graph.quantised import GroupedContract
from regblock.shapes import extents


def in_whole_groups(x: Tensor, axis: int, group: int) -> Tensor:
    """With zeros after the end of `axis`."""
    nothing, depth = (0,) * x.rank, x.shape[axis]
    missing = extents.ceiling_divide(depth, group) * group - depth
    return build.pad(x, nothing, build.with_extent(nothing, axis % x.rank, missing))


def group_members(right: Tensor, group: int) -> list[Tensor]:
    """The first element of each group along K, then the second, and so on."""
    padded, count = in_whole_groups(right, -2, group), extents.ceiling_divide(right.shape[-2], group)
    return [build.slice_axis(padded, right.rank - 2, member, count, group) for member in range(group)]


def word_of(members: Sequence[Tensor], places: Iterable[int]) -> Tensor:
    """Integers side by side in an unsigned word. One alone stays as it is."""
    if len(members) == 1:
        return members[0]
    bits = members[0].dtype.bits
    wide = (build.cast(build.cast(each, DType.of("u", bits)), DType.of("u", bits * len(members))) for each in members)
    return reduce(build.add, map(build.multiply, wide, (2 ** (bits * place) for place in places)))


def right_panels(right: Tensor, product: Product) -> Tensor:
    """`right` holds integers, or the bits of 16-bit floats in uint16."""
    item = product.item(product.right)
    words = word_of(group_members(right, product.group), product.places)
    return make(Convert(PanelLayout(product, item if item.is_float else None)), words)


def grouped_product(left: Tensor, panels: Tensor, product: Product) -> Tensor:
    elements = build.cast(in_whole_groups(left, -1, product.group), product.left)
    return make(GroupedContract(product), elements, panels)
