"""Install what is needed into .venv, then run the demonstration or the tests. Needs only Python 3.11 or newer.

python3 scripts/run.py demo
python3 scripts/run.py test [pytest's arguments]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# What each job installs, and the module that it runs.
JOBS = {"demo": (".", ["jaxglm", "demo"]), "test": (".[dev]", ["pytest", "-n", "auto", "--maxprocesses", "4"])}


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
    requirement, command = JOBS[sys.argv[1]]
    install(requirement)
    return subprocess.call([PYTHON, "-m", *command, *sys.argv[2:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
