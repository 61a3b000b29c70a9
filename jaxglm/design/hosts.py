"""Pass values between the processes of a `jax.distributed` job."""

import io
import pickle
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_ARRAY_PARTS = {"_frombuffer", "_reconstruct", "scalar", "dtype", "ndarray", "csr_array", "slice"}


class _ArraysOnly(pickle.Unpickler):
    """What arrives over the network may build arrays, and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ARRAY_PARTS or module.partition(".")[0] not in ("numpy", "scipy", "builtins"):
            raise pickle.UnpicklingError(f"{module}.{name} cannot be sent between processes. Use numbers or text.")
        return super().find_class(module, name)


def from_every_process(value: T) -> list[T]:
    """Each process's value, in process order. All of them must call this together."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    # Lengths are rounded up to a power of two, so that few shapes are compiled.
    size = 1 << int(process_allgather(np.int32(len(message).bit_length())).max())
    messages = process_allgather(np.pad(message, (0, size - len(message))))
    return [_ArraysOnly(io.BytesIO(row.tobytes())).load() for row in messages]
