"""Spread rows over devices and processes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from jaxglm.design.hosts import from_every_process
from jaxglm.design.sharded import Sharded
from jaxglm.errors import InputError
from jaxglm.inputs.vectors import as_numbers, as_vector


def shard(X: Any, *columns: Any, devices: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """`(X, *columns)` ready for `fit` or `objective`, with X's rows spread over this process's devices.

    In a `jax.distributed` job every process calls this with its own rows, of any number, and then makes the same
    calls as the others. X stays where it is; the `columns` (y, weights and so on) are sent to every process.

    >>> from jaxglm import fit
    >>> X, y = shard([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> fit(X, y, family="gaussian").coef.round(6).tolist()
    [1.0, 2.0]
    """
    local = list(jax.local_devices() if devices is None else devices)
    try:
        values = as_numbers(X, "X")
        if values.ndim != 2:
            raise InputError(f"X has shape {values.shape}, but must be a dense matrix of rows × columns.")
        vectors = [as_vector(column, f"argument {i}", len(values)) for i, column in enumerate(columns, 2)]
    except InputError as error:
        from_every_process(str(error))  # or the others would wait for this process
        raise
    edges = np.linspace(0, len(values), len(local) + 1).round().astype(int)
    layout = values.shape[1], len(vectors)
    everyone = from_every_process((layout, values.dtype, np.diff(edges), [d.id for d in local], vectors))
    for process, report in enumerate(everyone):
        if isinstance(report, str):
            raise InputError(f"In process {process}: {report}")
    layouts, dtypes, counts, ids, gathered = zip(*everyone, strict=True)
    if len(set(layouts)) > 1:
        raise InputError(f"The processes differ in their numbers of (columns of X, other arguments): {layouts}.")
    dtype = np.float32 if set(dtypes) == {np.dtype(np.float32)} else np.float64
    with jax.enable_x64(True):
        parts = [
            jax.device_put(values[a:b].astype(dtype), device)
            for (a, b), device in zip(pairwise(edges), local, strict=True)
        ]
    by_id = {device.id: device for device in jax.devices(local[0].platform)}
    design = Sharded.of(parts, np.concatenate(counts).tolist(), [by_id[i] for i in np.concatenate(ids)])
    return design, *(np.concatenate(pieces) for pieces in zip(*gathered, strict=True))
