"""Worker threads for passes over NumPy data. NumPy, BLAS and XLA all release the interpreter lock."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREAD_NAME = "jaxglm-worker"


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map(function, items)`, in order, on the worker threads. NumPy's floating-point warnings are off."""

    def quietly(item: T) -> R:
        with np.errstate(all="ignore"):
            return function(item)

    # A worker that waited for other workers could wait for ever.
    if len(items) == 1 or WORKERS == 1 or threading.current_thread().name.startswith(_THREAD_NAME):
        yield from map(quietly, items)
    else:
        with single_threaded_blas():
            yield from _pool(os.getpid()).map(quietly, items)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(WORKERS, thread_name_prefix=_THREAD_NAME)


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy has a BLAS of its own, which is only found once loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_holders = 0
_limit: Any = None


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS from competing with the workers. The limit is process-wide, so the last holder lifts it."""
    global _holders, _limit
    with _lock:
        if _holders == 0:
            _limit = _blas().limit(limits=1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.restore_original_limits()
