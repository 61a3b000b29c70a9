"""Install what is needed into .venv, then do a job. Needs only Python 3.11 or newer.

python3 scripts/run.py demo                       # the demonstration
python3 scripts/run.py test [pytest's arguments]  # the tests
python3 scripts/run.py device                     # the tests and the device benchmarks, on a GPU if there is one
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

TESTS = ["-m", "pytest", "-n", "auto", "--maxprocesses", "4"]
BENCHMARKS = ["scripts/benchmark.py", "device"]
# What each job installs, and the commands that it runs.
JOBS = {
    "demo": (".", [["-m", "jaxglm", "demo"]]),
    "test": (".[dev]", [TESTS]),
    "device": (".[dev,cuda,baselines]" if shutil.which("nvidia-smi") else ".[dev]", [TESTS, BENCHMARKS]),
}


def install(requirement: str) -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + requirement.encode()).hexdigest()
    stamp = ENVIRONMENT / f"installed-{digest[:16]}"
    if not stamp.exists():
        print(f"Installing {requirement} into {ENVIRONMENT} ...", file=sys.stderr)
        if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", requirement], cwd=ROOT):
            sys.exit("The installation failed: see pip's message above.")
        stamp.touch()


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    requirement, commands = JOBS[sys.argv[1]]
    install(requirement)
    # Otherwise the first process to reach a GPU takes three quarters of its memory.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    for command in commands:
        if failure := subprocess.call([PYTHON, *command, *sys.argv[2:]], cwd=ROOT, env=environment):
            return failure
    return 0


if __name__ == "__main__":
    sys.exit(main())
