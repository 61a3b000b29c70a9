"""How many fits of one X a compiled program makes at once, and where."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax

from jaxglm.design import devices
from jaxglm.design.base import Design, as_array
from jaxglm.design.dense import Dense
from jaxglm.design.threads import in_parallel
from jaxglm.design.views import WithIntercept

Function = Callable[..., Any]

_CACHED_PREDICTORS = 2**18  # rows × fits on a CPU, so that a batch's predictors stay in cache
# A design of codes or a sparse one grows when it is copied into one array, so it must be smaller than a dense one.
_LARGEST_COPY, _LARGEST_EXPANSION = 2**26, 2**21


class Batching(NamedTuple):
    size: int  # the most fits in a batch
    compile: Callable[[Function], Function]  # for a function that takes `has_cheap_products`
    map: Callable[[Function, Sequence[Any]], Iterator[Any]]  # runs a function on each batch


def batching(design: Design, n_predictors: int) -> Batching:
    """A CPU takes a small batch on each core, and a device one large batch after another."""
    entries = design.shape[0] * n_predictors
    if design.on_host:
        return Batching(min(64, max(8, 1 << (_CACHED_PREDICTORS // entries).bit_length() >> 1)), _for_host, in_parallel)
    return Batching(max(8, devices.block_entries() // (entries * n_predictors)), _for_device, map)


@cache
def _for_host(function: Function) -> Function:
    return devices.jit_for_host(partial(function, has_cheap_products=False))


@cache
def _for_device(function: Function) -> Function:
    return jax.jit(partial(function, has_cheap_products=True))


def in_jax(design: Design) -> Design | None:
    """X as a compiled program takes it, or None if NumPy data are too large to copy for that."""
    if not design.on_host:
        return design
    (n, p), stored = design.shape, design.inner if isinstance(design, WithIntercept) else design
    if n * p > (_LARGEST_COPY if isinstance(stored, Dense) else _LARGEST_EXPANSION):
        return None
    return Dense(jax.device_put(design.map(as_array), devices.host()))
