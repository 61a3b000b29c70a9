"""What the machine allows: memory, and forked workers."""

import multiprocessing
import warnings

import psutil
import pytest

import jaxglm
from jaxglm import memory

GIB = 2**30


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "taken"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_limit_on_the_process_counts(kind, taken):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), taken) + GIB // 2, before[1]))
    try:
        memory.require_memory(0.3 * GIB, "This", "")
        with pytest.raises(jaxglm.InputError, match=r"0.7 GiB of memory, and 0.5 GiB are free under this process's"):
            memory.require_memory(0.7 * GIB, "This", "")
    finally:
        process.rlimit(kind, before)


@pytest.mark.parametrize(
    ("controller", "limit", "use", "cache", "unlimited"),
    [
        ("", "memory.max", "memory.current", "inactive_file", "max"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63 - 4096),
    ],
)
def test_a_limit_on_an_enclosing_container_counts(controller, limit, use, cache, unlimited, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"5:cpu:/other\n0:{controller}:/pod/job\n")
    for group, most in (("pod", 2 * GIB), ("pod/job", unlimited)):
        (folder := tmp_path / controller / group).mkdir(parents=True)
        for name, text in {limit: most, use: 2 * GIB, "memory.stat": f"anon 5\n{cache} {GIB // 2}"}.items():
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_ALL_GROUPS", tmp_path)
    memory.require_memory(0.4 * GIB, "This", "")
    with pytest.raises(jaxglm.InputError, match=r"0.5 GiB are free under this container's limit. Do less"):
        memory.require_memory(0.6 * GIB, "This", "Do less.")


def slope(family):
    return jaxglm.fit([0, 1, 2], [1, 2, 4], family=family).coef[1]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fit_in_a_forked_worker_names_spawn():
    slope("poisson")
    with (
        warnings.catch_warnings(action="ignore"),  # Python and JAX both warn of the fork
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(jaxglm.Error, match="spawn"),
    ):
        pool.apply_async(slope, ["poisson"]).get(timeout=30)
