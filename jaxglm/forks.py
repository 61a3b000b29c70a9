"""JAX's threads do not survive a fork, so a child that computes after its parent did would wait for ever."""

import os

from jaxglm.errors import Error

_first_process: int | None = None


def claim_runtime() -> None:
    """Note that this process computes with JAX, or refuse if it was forked from one that did."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise Error(
            "This process was forked from one that had already used JAX, whose threads a fork does not copy. Start "
            "workers with multiprocessing.get_context('spawn'), or pass that as mp_context= to ProcessPoolExecutor."
        )
