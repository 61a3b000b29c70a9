"""Run a job on an accelerator, or down its path on a second CPU device, and record what decides its speed there."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import jax
import numpy as np

from jaxglm.design import compiled, devices

BLOCK_ENTRIES = 2**15  # so that a test's small X is many blocks, as a large one is on a GPU
_GET_BUFFER = 1  # CPython's number for that slot of a type


def device():
    return jax.devices()[1 if jax.devices()[0].platform == "cpu" else 0]


def put(*arrays):
    """On that device, with all their digits."""
    with jax.enable_x64(True):
        placed = [jax.device_put(np.asarray(array), device()) for array in arrays]
    return placed[0] if len(placed) == 1 else placed


@dataclass
class Record:
    fetched: list = field(default_factory=list)  # the bytes of each array that came to the host
    passes: list = field(default_factory=list)  # the function's name and the number of rows
    compilations: int = 0
    scratch: int = 0  # bytes; the most that any of those programs needs

    def passes_over(self, n_rows):
        return [name for name, rows in self.passes if rows == n_rows]


@contextmanager
def watched(block_entries=BLOCK_ENTRIES):
    """Programs that an earlier test compiled are not counted again, so give a job a shape of its own to count them."""
    record, kind = Record(), type(put(0.0))
    value, launch, client = kind._value, compiled.launch, device().client

    def fetch(array):
        if device() in array.devices():
            record.fetched.append(array.nbytes)
        return value.fget(array)

    def count_pass(design, task, row_arrays):
        if not devices.is_traced(design, task, row_arrays):
            record.passes.append((task.shared.get("apply", task.function).__name__, design.shape[0]))
        return launch(design, task, row_arrays)

    before = client.live_executables()
    with (
        _without_shared_memory(kind),
        mock.patch.object(kind, "_value", property(fetch)),
        mock.patch.object(compiled, "launch", count_pass),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(devices, "_ACCELERATOR_ENTRIES", block_entries),
    ):
        yield record
        known = set(map(id, before))
        programs = [p for p in client.live_executables() if id(p) not in known and device() in p.local_devices()]
    record.compilations = len(programs)
    record.scratch = max((program.get_compiled_memory_stats().temp_size_in_bytes for program in programs), default=0)


@contextmanager
def _without_shared_memory(kind):
    """NumPy reads a CPU device's array in place, which no hook sees. Without that, it must ask, as it does a GPU."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    reader = get_slot(kind, _GET_BUFFER)
    words = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(id(kind))
    slot = list(words).index(reader)
    words[slot] = None
    try:
        yield
    finally:
        words[slot] = reader
