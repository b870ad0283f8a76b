"""Lets whoever started some long work show which stage it is at. By default nothing is shown."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

DISPLAY: ContextVar[Callable[[str], AbstractContextManager[object]]] = ContextVar("display", default=nullcontext)


def stage(description: str) -> AbstractContextManager[object]:
    return DISPLAY.get()(description)
