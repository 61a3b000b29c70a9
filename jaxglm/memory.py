"""How much memory a job may still take, so that one that cannot fit is refused before it starts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxglm.errors import InputError

_GIB = 2**30
_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, in versions 2 and 1 of Linux's control groups: the limit, the use, and the cache that can be dropped.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def require_memory(needed: float, job: str, remedy: str) -> None:
    """Refuse a job that needs more bytes than the machine, the process's limits or its container leave."""
    if needed < _GIB / 4:  # not worth the look
        return
    free, where = min([*_left_to_process(), *_left_to_container()])
    if needed > free:
        raise InputError(
            f"{job} needs about {needed / _GIB:,.1f} GiB of memory, and {max(free, 0) / _GIB:,.1f} GiB are free "
            f"{where}. {remedy}"
        )


def _left_to_process() -> Iterator[tuple[int, str]]:
    import psutil

    yield psutil.virtual_memory().available, "on this machine"
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken, "under this process's limit (ulimit)"


def _left_to_container() -> Iterator[tuple[int, str]]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        own, (limit, use, cache) = Path(path.lstrip("/")), _GROUP_FILES[controller]
        for folder in (_ALL_GROUPS / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(counts.get(cache, 0)), "under this container's limit"
