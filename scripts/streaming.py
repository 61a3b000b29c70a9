"""Fit Parquet files of 1M to 30M rows, each in a new process, and print the time and the peak memory.

python scripts/streaming.py                   # needs 4.3 GB in the temporary folder
python scripts/streaming.py --millions 1 2 4
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SLOPES = np.linspace(-0.4, 0.4, 17)
LEVELS = np.linspace(0, 1, 50)
FORMULA = "y ~ group + scale(x0) + " + " + ".join(f"x{column}" for column in range(1, len(SLOPES)))
MEMORY_LIMIT = 1.5e9


def million_rows(seed: int) -> pa.Table:
    """A logistic response, a text column, and numbers of which one in a thousand rows lacks one."""
    rng, n = np.random.default_rng(seed), 10**6
    x, codes = rng.standard_normal((len(SLOPES), n)), rng.integers(len(LEVELS), size=n)
    y = SLOPES @ x + LEVELS[codes] + rng.logistic(size=n) > 0
    x[1, rng.random(n) < 1e-3] = np.nan
    group = pa.array([f"g{level:02}" for level in range(len(LEVELS))]).take(codes)
    return pa.table({"y": y.astype(np.int8), "group": group} | {f"x{i}": column for i, column in enumerate(x)})


def write(path: Path, millions: int) -> None:
    with pq.ParquetWriter(path, million_rows(0).schema, compression="none", use_dictionary=["group"]) as writer:
        for seed in range(millions):
            writer.write_table(million_rows(seed))


def measure(path: str) -> dict[str, float]:
    import warnings

    import jaxglm
    from jaxglm.inputs.formulas import batches

    warnings.simplefilter("ignore", jaxglm.FitWarning)
    batches.MOST_VALUES_HELD = 0  # the smallest file would be read into memory, and should be timed like the others
    jaxglm.fit(FORMULA, million_rows(0)[:5000], family="binomial")  # imports are no part of the time per row
    start = time.perf_counter()
    model = jaxglm.fit(FORMULA, path, family="binomial")
    seconds = time.perf_counter() - start
    worst = abs((model.coef - np.r_[LEVELS, SLOPES]) / model.std_errors).max()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "peak": peak, "worst": worst, "dropped": model.n_dropped}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 3, 10, 30], help="numbers of rows")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child)))
        return
    print("rows   file GB  seconds  s per 1M rows  peak GB  dropped  largest |estimate − truth| / error")
    for millions in arguments.millions:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.parquet")
            write(path, millions)
            child = subprocess.run([sys.executable, __file__, "--child", path], stdout=subprocess.PIPE, check=True)
            result, size = json.loads(child.stdout), path.stat().st_size
        print(
            f"{millions:3}M {size / 1e9:9.2f} {result['seconds']:8.1f} {result['seconds'] / millions:14.2f} "
            f"{result['peak'] / 1e9:8.2f} {result['dropped']:8,}  {result['worst']:.1f}",
            flush=True,
        )
        if result["peak"] > MEMORY_LIMIT or result["worst"] > 5:
            sys.exit("That fit took more than 1.5 GB, or missed the true coefficients.")


if __name__ == "__main__":
    main()
