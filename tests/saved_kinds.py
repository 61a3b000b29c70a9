"""One small model of every kind, for the tests of storage.

`python -m tests.saved_kinds` adds the files that tests/data/saved lacks for the current format version, each
with what it predicted. It never replaces one: they stand for the files that users already have.
"""

import json
import warnings
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import jaxglm
from jaxglm.features import kernel, polynomial
from jaxglm.storage.model_files import FORMAT_VERSION

KEPT = Path(__file__).parent / "data/saved"
PENGUINS = pd.read_csv(str(files("jaxglm") / "data/penguins.csv")).dropna().reset_index(drop=True)
FEW = PENGUINS[::12]
BILLS = FEW[["bill_length_mm", "bill_depth_mm"]].to_numpy()
COUNTS = scipy.sparse.csr_array(np.floor(BILLS) % 3)
TRANSFORMED = (
    "body_mass_g ~ log(bill_length_mm) * sex + bs(flipper_length_mm, df=4) + poly(bill_depth_mm, 2)"
    " + C(species, Sum) + scale(year) + C(island, Treatment('Dream'))"
)

# Each fits a model, and gives rows for it to predict.
KINDS = {
    "arrays": (lambda: jaxglm.fit(BILLS, FEW.sex.to_numpy(), family="binomial", link="probit"), BILLS),
    "formula": (lambda: jaxglm.fit(TRANSFORMED, PENGUINS, family="gamma", cluster="island"), FEW),
    "exposure": (lambda: jaxglm.fit("body_mass_g ~ sex", FEW, family="negative_binomial", exposure="year"), FEW),
    "multinomial": (lambda: jaxglm.fit("island ~ bill_depth_mm", PENGUINS, family="multinomial"), FEW),
    "predictors": (
        lambda: jaxglm.fit({"mean": "body_mass_g ~ sex", "scale": "~ species"}, PENGUINS, family="location_scale"),
        FEW,
    ),
    "lasso": (lambda: jaxglm.fit(BILLS, FEW.body_mass_g, family="tweedie", power=1.5, l1=1, standardize=True), BILLS),
    "groups": (lambda: jaxglm.fit("year ~ island + sex", FEW, family="gaussian", l1=0.01, penalty_groups="terms"), FEW),
    "absorbed": (lambda: jaxglm.fit("sex ~ bill_depth_mm | species + year", PENGUINS, family="binomial"), FEW),
    "separated": (lambda: jaxglm.fit([1, 1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 1, 1], family="binomial"), [1, 0]),
    "polynomial": (lambda: jaxglm.fit(BILLS, FEW.body_mass_g, family="huber", features=polynomial(2)), BILLS),
    "kernel": (
        lambda: jaxglm.fit("sex ~ bill_depth_mm", FEW, family="binomial", features=kernel(landmarks=4), l2=0.1),
        FEW,
    ),
    "gaussian_naive_bayes": (lambda: jaxglm.naive_bayes("species ~ bill_length_mm + body_mass_g", FEW), FEW),
    "bernoulli_naive_bayes": (lambda: jaxglm.naive_bayes(COUNTS, FEW.species, event_model="bernoulli"), COUNTS),
    "mixed_naive_bayes": (lambda: jaxglm.naive_bayes("sex ~ island + body_mass_g", FEW), FEW),
    "mixed_neighbors": (lambda: jaxglm.nearest_neighbors("sex ~ island + body_mass_g", FEW, k=3), FEW),
    "neighbors": (lambda: jaxglm.nearest_neighbors("species ~ scale(bill_length_mm)", FEW, k=3), FEW),
    "sparse_neighbors": (lambda: jaxglm.nearest_neighbors(COUNTS, FEW.sex, metric="manhattan"), COUNTS),
}


def fitted(kind):
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        return KINDS[kind][0]()


if __name__ == "__main__":
    folder = KEPT / f"version_{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "predictions.json"
    predictions = json.loads(record.read_text()) if record.exists() else {}
    for kind in [kind for kind in KINDS if kind not in predictions]:
        model = fitted(kind)
        model.save(folder / f"{kind}.json")
        predictions[kind] = model.predict(KINDS[kind][1])[::4].tolist()
    record.write_text(json.dumps(predictions) + "\n")
