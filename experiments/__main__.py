"""Run the experiments, and write each one's figure as NAME.png and its numbers as NAME.json.

python -m experiments                   # all of them
python -m experiments ridge --out here  # those whose name contains "ridge", into the folder "here"
"""

import argparse
import importlib
import io
import json
import pkgutil
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

HERE = Path(__file__).parent


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules([str(HERE)]) if not module.name.startswith("_"))


def run(name: str, figures: Path, results: Path) -> dict[str, Any]:
    """Run one experiment in float64, write its two files and return its numbers."""
    with jax.enable_x64(True):
        figure, numbers = importlib.import_module(f"experiments.{name}").run()
    for folder in (figures, results):
        folder.mkdir(parents=True, exist_ok=True)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=100)
    plt.close(figure)
    # A palette makes the file a third of the size.
    Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(figures / f"{name}.png")
    lines = [f" {json.dumps(key)}: {json.dumps(_plain(value), ensure_ascii=False)}" for key, value in numbers.items()]
    (results / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return numbers


def _plain(value: Any) -> Any:
    """JSON's types, with floats to six digits and null for those that are not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if np.isfinite(value) else None
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of experiments' names")
    parser.add_argument("--out", type=Path, help="one folder for all files, not docs/figures and experiments/results")
    arguments = parser.parse_args()
    chosen = [name for name in names() if not arguments.names or any(part in name for part in arguments.names)]
    if not chosen:
        parser.error(f"no experiment has such a name. Choose from {', '.join(names())}.")
    figures, results = arguments.out or HERE.parent / "docs" / "figures", arguments.out or HERE / "results"
    plt.switch_backend("agg")
    for name in chosen:
        run(name, figures, results)
        print(f"{name}: {figures / name}.png, {results / name}.json", flush=True)


if __name__ == "__main__":
    main()
