"""The command line against short scripts: a new process, from a CSV file to its output in a file."""

import json
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, folder_with_package

Call = Callable[[], Any]

_NUMBERS = list("abcdefgh")
_FORMULA = "y ~ group + " + " + ".join(_NUMBERS)
_DUMMIES = """
import pickle, sys, pandas as pd
data = pd.read_csv("data.csv", engine="pyarrow")
X = pd.get_dummies(data[["group"]], drop_first=True, dtype=float).join(data[list("abcdefgh")])
"""
_FITS = {
    "pandas and scikit-learn": f"""{_DUMMIES}
from sklearn.linear_model import LogisticRegression
model = LogisticRegression(C=float("inf"), solver="newton-cholesky", tol=1e-7).fit(X, data.y)
pickle.dump(model, open("model.pickle", "wb"))
print([*model.intercept_.tolist(), *model.coef_[0].tolist()])
""",
    "pandas and statsmodels": f"""
import pandas as pd, statsmodels.formula.api as smf
print(smf.logit({_FORMULA!r}, pd.read_csv("data.csv", engine="pyarrow")).fit(disp=False).params.tolist())
""",
}
_PREDICTION = f"""{_DUMMIES}
model = pickle.load(open("model.pickle", "rb"))
pd.DataFrame({{"prediction": model.predict_proba(X)[:, 1], "class": model.predict(X)}}).to_csv(sys.stdout, index=False)
"""
_FIT = ["-m", "jaxglm", "fit", "data.csv", _FORMULA, "--family", "binomial", "--save", "model.json", "--json"]


def rows(n: int, seed: int) -> Any:
    import pandas as pd

    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.standard_normal((n, len(_NUMBERS))).round(5), columns=_NUMBERS)
    codes = rng.integers(10, size=n)
    frame["group"] = np.array([f"g{level}" for level in range(10)])[codes]
    return frame.assign(y=1 * (frame.a - 0.5 * frame.b + 0.1 * codes + rng.logistic(size=n) > 0))


def reference(frame: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """scikit-learn's model at a tight tolerance, its coefficients and its predictions."""
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    X = pd.get_dummies(frame[["group"]], drop_first=True, dtype=float).join(frame[_NUMBERS])
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, frame.y)
    return model, np.append(model.intercept_, model.coef_), model.predict_proba(X)[:, 1]


def process(arguments: list[str], frame: Any, _: None, before: Callable[[Any, Path], None] | None = None) -> Call:
    import pyarrow.csv

    folder = folder_with_package()
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pyarrow.table(frame), f"{folder.name}/data.csv", options)
    if before is not None:
        before(frame, Path(folder.name))

    def call() -> Path:
        with (output := Path(folder.name, "output")).open("wb") as file:
            subprocess.run([sys.executable, *arguments], cwd=folder.name, stdout=file, check=True)
        return output

    return call


def save_ours(frame: Any, folder: Path) -> None:
    import jaxglm

    jaxglm.fit(_FORMULA, frame, family="binomial").save(folder / "model.json")


def save_theirs(frame: Any, folder: Path) -> None:
    (folder / "model.pickle").write_bytes(pickle.dumps(reference(frame)[0]))


def fit_error(_: Any, output: Path, expected: Any) -> float:
    printed = json.loads(output.read_text())
    coef = printed if isinstance(printed, list) else [row["coef"] for row in printed["coefficients"]]
    return float(np.linalg.norm(coef - expected[1]) / np.linalg.norm(expected[1]))


def prediction_error(_: Any, output: Path, expected: Any) -> float:
    import pandas as pd

    return float(abs(pd.read_csv(output, engine="pyarrow").prediction - expected[2]).max())


_FITTERS = {"jaxglm": Contender(partial(process, _FIT))} | {
    name: Contender(partial(process, ["-c", script])) for name, script in _FITS.items()
}
_PREDICTORS = {
    "jaxglm": Contender(partial(process, ["-m", "jaxglm", "predict", "model.json", "data.csv"], before=save_ours)),
    "pandas and scikit-learn": Contender(partial(process, ["-c", _PREDICTION], before=save_theirs)),
}

WORKLOADS = [
    Workload(f"command {name}, {size} rows", partial(rows, n), reference, error, contenders)
    for name, error, contenders in (("fit", fit_error, _FITTERS), ("predict", prediction_error, _PREDICTORS))
    for size, n in (("1,000", 1000), ("1M", 10**6))
]
