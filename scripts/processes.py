"""Fit 1,000,000 × 50 logistic rows in two processes on loopback, each with only its own, and compare with one process.

python scripts/processes.py
"""

import multiprocessing
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from benchmarks import table

ROWS = (400_001, 599_999)


def rows_of(process: int) -> tuple[np.ndarray, np.ndarray]:
    return table(process, ROWS[process], 50, "binomial")


def timed_fit(data: Any) -> tuple[np.ndarray, float, float]:
    import jaxglm

    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        model = jaxglm.fit(*data, family="binomial")
        seconds.append(time.perf_counter() - start)
    return np.array([model.coef, model.std_errors]), seconds[0], statistics.median(seconds[1:])


def one_of_two(address: str, process: int) -> tuple[np.ndarray, float, float]:
    import jax

    import jaxglm

    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    result = timed_fit(jaxglm.shard(*rows_of(process)))
    jax.distributed.shutdown()
    return result


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(("process 0", "process 1"), pool.map(one_of_two, [address] * 2, range(2)), strict=True))
    alone = timed_fit([np.concatenate(parts) for parts in zip(rows_of(0), rows_of(1), strict=True)])
    for name, (found, first, warm) in {"one process": alone, **results}.items():
        gap = (abs(found - alone[0]) / alone[0][1]).max()
        print(f"{name:12} first {first:5.2f} s, warm {warm:5.2f} s, off by at most {gap:.0e} standard errors")


if __name__ == "__main__":
    main()
