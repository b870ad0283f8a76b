"""A lock that a forked child never inherits in its held state."""

import os
import threading


class ProcessLock:
    """The thread that held it is not there in the child, so each process has a lock of its own."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()
