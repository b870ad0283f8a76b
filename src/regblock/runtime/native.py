"""Programs that run in this process."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from regblock.dtypes import Array
from regblock.errors import InputError
from regblock.runtime import support
from regblock.runtime.cores import placement, usable_cores
from regblock.runtime.program import EntryPoint, Program

MOST_THREADS = 1024  # as in c/runtime.h
_LOADING = threading.Lock()


@functools.cache
def _load() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(support.python_library()))
    table = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    library.regblock_python_start(ctypes.py_object(table), ctypes.c_int64(object.__basicsize__))
    library.regblock_python_set_threads(ctypes.c_int64(min(usable_cores(), MOST_THREADS)))
    library.regblock_python_bind.restype = ctypes.py_object
    return library


def run_time() -> ctypes.PyDLL:
    """The process's one copy of the support library, and so of the thread pool."""
    with _LOADING:
        return _load()


def checked_threads(threads: int) -> int:
    if not isinstance(threads, int | np.integer) or not 0 <= threads <= MOST_THREADS:
        raise InputError(
            f"the number of threads must be from 1 to {MOST_THREADS}, or 0 for the default, not {threads!r}"
        )
    return int(threads)


def set_num_threads(threads: int) -> None:
    """Set the threads for `matmul`, and for sessions that name no number of their own. 0 is one per usable core."""
    count = checked_threads(threads) or min(usable_cores(), MOST_THREADS)
    run_time().regblock_python_set_threads(ctypes.c_int64(count))


def pin_threads() -> None:
    """Give each of the pool's workers a core of its own, from now on. Threads that make requests stay free."""
    cpus = placement()[:MOST_THREADS]
    run_time().regblock_pool_pin((ctypes.c_int * len(cpus))(*cpus), len(cpus))


def _objects(items: Sequence[Any]) -> ctypes.Array[Any]:
    return (ctypes.py_object * len(items))(*items)


class NativeProgram(Program):
    def __init__(self, entry: EntryPoint, weights: Sequence[Array], threads: int) -> None:
        super().__init__(entry)
        library = ctypes.CDLL(str(entry.library))
        self._dtypes = [port.dtype.numpy for port in (*entry.inputs, *entry.outputs)]
        weights = [np.require(weight, requirements=["A", "C"]) for weight in weights]
        tables = (
            (ctypes.c_void_p * len(weights))(*(weight.ctypes.data for weight in weights)),
            _objects([port.name for port in entry.inputs]),
            _objects(self._dtypes),
        )
        function, signature = library[entry.name], library[f"{entry.name}_signature"]
        owner = ctypes.py_object((tables, weights))
        self.call, self.call_feed = run_time().regblock_python_bind(  # type: ignore[method-assign]
            function, signature, *tables, ctypes.c_int64(threads), owner
        )

    def run(self, *arrays: Array) -> list[Array]:
        outcome = self.call(*arrays)
        if outcome is None:
            pairs = zip(arrays, self._dtypes, strict=False)
            outcome = self.call(*(np.require(array, dtype, ["A", "C", "E"]).view(dtype) for array, dtype in pairs))
        return self.outputs_of(outcome)
