"""Load the library quickly: a small job is nearly all imports and compilation."""

import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxglm.cli.files import Source
from jaxglm.inputs.kinds import is_parquet

_FOR_FITS = ("models.fitting", "inputs.formulas.learning", "inputs.formulas.parsing")


def start(source: Source | None = None) -> Callable[[], Any]:
    """Returns what opens `source`. A file is parsed meanwhile, since imports use only one core."""
    opened: Any = source and source.open
    # Once JAX is loaded the command is a guest in another program, whose settings are its own.
    if "jax" in sys.modules:
        return opened
    use_compile_cache()
    # Imports make many objects and no garbage. Frozen, they are not searched for it again, not even at exit.
    gc.disable()
    import pyarrow

    importlib.import_module("jaxglm.inputs.files.reading")
    cores = pyarrow.cpu_count()
    pyarrow.set_cpu_count(max(1, cores - 1))  # the other is for the imports
    if source and source.path.is_file() and not is_parquet(source.path):
        opened = ThreadPoolExecutor(1).submit(source.open).result
    for module in ("cli.output", "inputs.formulas.encoder", *(_FOR_FITS if source else ())):
        importlib.import_module(f"jaxglm.{module}")
    pyarrow.set_cpu_count(cores)
    gc.freeze()
    gc.enable()
    return opened


def use_compile_cache() -> None:
    """JAX runs whatever it finds in the folder, so it is only used if nobody else can write there."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or sys.platform == "win32":
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxglm"
        if not (folder.is_absolute() and _is_private(folder)):
            return
    except (OSError, RuntimeError):  # no home, or a read-only one: the command is only slower
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    # Each kernel compiles in well under the second that JAX otherwise asks for.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A full disk or a damaged entry costs a compilation and changes no result.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _is_private(folder: Path) -> bool:
    """Create the folder if need be, and say whether it is this user's alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
