"""Nested arguments: tuples and dataclasses, with anything else as a leaf."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")


class Static:
    """Marks a dataclass that holds only compile-time values, so that walks skip it."""


def map_leaves(tree: Any, kind: type[Leaf] | tuple[type[Leaf], ...], change: Callable[[Leaf], Any]) -> Any:
    """A copy of `tree` in which each instance of `kind` is replaced, in a fixed order."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is tuple:
        return tuple([map_leaves(item, kind, change) for item in tree])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Static | type):
        return type(tree)(*[map_leaves(getattr(tree, field.name), kind, change) for field in dataclasses.fields(tree)])
    return tree


def leaves(tree: Any, kind: type[Leaf] | tuple[type[Leaf], ...]) -> list[Leaf]:
    """The instances of `kind`, in the order that `map_leaves` visits them."""
    found: list[Leaf] = []

    def note(leaf: Leaf) -> Leaf:
        found.append(leaf)
        return leaf

    map_leaves(tree, kind, note)
    return found
