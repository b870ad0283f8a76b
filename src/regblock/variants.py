"""The forms in which one model is compiled. Nearly every request is served by the first, `Variant()`."""

from dataclasses import dataclass

from regblock.errors import InputError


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


PRECISIONS = ("exact", "bf16", "fp16", "dlfloat16", "int8", "int4")


@dataclass(frozen=True)
class Settings:
    """What a user may trade for speed. A device carries it to the passes, and into the cache's key."""

    precision: str = "exact"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; choose {', '.join(PRECISIONS)}")


EXACT = Settings()
