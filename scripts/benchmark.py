"""Time each workload against its peers, at equal accuracy, with every contender in a process of its own.

python scripts/benchmark.py                 # everything
python scripts/benchmark.py logistic sweep  # workloads whose name contains one of these
"""

import argparse
import copy
import importlib
import json
import pickle
import pkgutil
import platform
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import benchmarks
import psutil
from benchmarks import Contender, Workload

ACCURACY = 1e-6
SLOW = 5  # seconds; a call that takes longer is timed only once


def workloads() -> dict[str, Workload]:
    modules = (importlib.import_module(f"benchmarks.{m.name}") for m in pkgutil.iter_modules(benchmarks.__path__))
    return {workload.name: workload for module in modules for workload in getattr(module, "WORKLOADS", [])}


def peak_memory(call: Any) -> float:
    """The most resident memory during a call, above what was resident before it, in MB."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / 1e6


def measure(workload: Workload, contender: Contender, loosest: int, data: Any, reference: Any) -> dict[str, Any]:
    first, call = None, None
    for tolerance in contender.tolerances[loosest:]:
        call = contender.prepare(data, tolerance)
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        first = seconds if first is None else first
        error = workload.error(data, result, reference)
        if error <= ACCURACY:
            break
    assert call is not None
    times: list[float] = []
    while seconds < SLOW and (len(times) < 3 or sum(times) < 1.5) and len(times) < 500:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    memory = peak_memory(call) if seconds < SLOW else None
    warm = statistics.median(times or [seconds])
    return {"warm": warm, "first": first, "memory": memory, "error": error, "tolerance": tolerance}


def in_own_process(workload: Workload, name: str, inputs: Path, limit: float, loosest: int) -> dict[str, Any] | str:
    python = workload.contenders[name].python()
    if python is None:
        return "not installed"
    command = [python, __file__, "--child", workload.name, name, str(inputs), str(loosest)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        return f"not accurate within {limit:.0f} s"
    if done.returncode:
        return "failed: " + (done.stderr.strip().splitlines() or ["killed"])[-1]
    return json.loads(done.stdout.splitlines()[-1])


def best_of(rounds: int, workload: Workload, names: list[str], inputs: Path, limit: float) -> dict[str, Any]:
    """The contenders take turns, so that a busy spell on the machine does not fall on only one of them."""
    results: dict[str, Any] = {name: in_own_process(workload, name, inputs, limit, 0) for name in names}
    for name in names * (rounds - 1):
        best = results[name]
        if isinstance(best, str) or best["warm"] > SLOW:
            continue
        loosest = workload.contenders[name].tolerances.index(best["tolerance"])
        again = in_own_process(workload, name, inputs, limit, loosest)
        if not isinstance(again, str):
            best.update({key: min(best[key], again[key]) for key in ("warm", "first")})
    return results


def report(workload: Workload, results: dict[str, Any]) -> None:
    print(f"\n{workload.name}")
    ours = results["jaxglm"]
    for name, result in results.items():
        if isinstance(result, str):
            print(f"  {name:32} {result}")
            continue
        ratio = "" if isinstance(ours, str) else f"{result['warm'] / ours['warm']:7.2f}×"
        memory = "       " if result["memory"] is None else f"{result['memory']:4.0f} MB"
        verdict = "" if result["error"] <= ACCURACY else "  NOT ACCURATE"
        print(
            f"  {name:32} {result['warm'] * 1e3:10.2f} ms {ratio}  first {result['first']:6.2f} s  {memory}"
            f"  error {result['error']:.0e}{verdict}"
        )
    accurate = {n: r["warm"] for n, r in results.items() if not isinstance(r, str) and r["error"] <= ACCURACY}
    if accurate.pop("jaxglm", None) and accurate:
        fastest = min(accurate, key=accurate.__getitem__)
        print(f"  => {accurate[fastest] / ours['warm']:.2f}× the fastest peer, {fastest}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of workload names")
    parser.add_argument("--peers", nargs="*", help="parts of peers' names; none for jaxglm alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=1, help="processes for each contender; the fastest counts")
    parser.add_argument("--limit", type=float, default=60, help="seconds for each contender")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, contender, inputs, loosest = arguments.child
        workload = workloads()[name]
        # Unpickled arrays lie in the file's buffer. Copies get NumPy's own memory, as a user's arrays have.
        data, reference = copy.deepcopy(pickle.loads(Path(inputs).read_bytes()))
        print(json.dumps(measure(workload, workload.contenders[contender], int(loosest), data, reference)))
        return
    print(f"{platform.platform()}, {psutil.cpu_count()} cores, Python {sys.version.split()[0]}")
    for name, workload in workloads().items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        wanted = [c for c in workload.contenders if arguments.peers is None or any(p in c for p in arguments.peers)]
        with tempfile.TemporaryDirectory() as folder:
            data, inputs = workload.data(arguments.seed), Path(folder, "inputs.pickle")
            inputs.write_bytes(pickle.dumps((data, workload.reference(data)), protocol=4))
            del data
            chosen = list(dict.fromkeys(["jaxglm", *wanted]))
            report(workload, best_of(arguments.rounds, workload, chosen, inputs, arguments.limit))


if __name__ == "__main__":
    main()
