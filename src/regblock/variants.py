"""The forms in which one model is compiled. Nearly every request is served by the first, `Variant()`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """An `optimistic` form assumes ordinary shapes, and checks that they are.

    `ranks` are those of inputs that declare none. `values` are (name, shape, bytes) of inputs that decide a rank or an
    axis. `overridden` are initializers that the caller feeds.
    """

    optimistic: bool = True
    ranks: tuple[tuple[str, int], ...] = ()
    values: tuple[tuple[str, tuple[int, ...], bytes], ...] = ()
    overridden: tuple[str, ...] = ()


class NeedsValues(Exception):
    """The model can only be compiled once the values of these inputs are known."""

    def __init__(self, names: set[str]) -> None:
        self.names = names
