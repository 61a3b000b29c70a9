import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.design import streamed
from jaxglm.inputs.arrays import as_design
from tests.problems import irls, problem


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "BATCH_ENTRIES", 3000)

    def store(X, mode="r"):
        np.save(tmp_path / "X.npy", X)
        return np.load(tmp_path / "X.npy", mmap_mode=mode)

    return store


@pytest.mark.parametrize(("family", "order"), [("gaussian", "C"), ("binomial", "F"), ("gamma", "C")])
def test_batches_give_the_fit_of_the_whole(mapped, family, order):
    X, y = problem(family, 10_001)
    X = np.asarray(X + np.array([1e4, 0, 0, 0]), order=order)
    on_disk = mapped(X)
    assert len(as_design(on_disk).edges) > 10
    model = jaxglm.fit(on_disk, y, family=family)
    assert_allclose([model.coef, model.std_errors], irls(X, y, family), rtol=1e-6)
    assert_allclose(model.predict(on_disk), model.predict(X))


@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize("options", [{"covariance": "HC3"}, {"cluster": np.arange(2000) // 7}, {"l1": 0.01}], ids=len)
def test_aliasing_separation_and_sandwiches_across_batches(mapped, options):
    X, y = problem("poisson", 2000)
    X = np.column_stack([X, X[:, 0] - X[:, 1], (y == 0) & (np.arange(len(y)) > 1900)])
    model, whole = (jaxglm.fit(data, y, family="poisson", **options) for data in (mapped(X), X))
    assert (model.aliased, model.separated) == (whole.aliased, whole.separated)
    assert_allclose(model.predict(X), whole.predict(X), rtol=1e-6)
    assert whole.std_errors is None or np.allclose(model.std_errors, whole.std_errors, equal_nan=True)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_changes_to_a_map_survive_the_fit(mapped, mode):
    X, y = problem("gaussian", 2000)
    on_disk = mapped(np.zeros_like(X), mode)
    on_disk[:] = X
    assert_allclose(jaxglm.fit(on_disk, y, family="gaussian").coef, irls(X, y, "gaussian")[0])
    assert (on_disk == X).all()


def test_a_nan_in_a_late_batch_is_located(mapped):
    X, y = problem("binomial", 2000)
    X[1777, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1777, column 2"):
        jaxglm.fit(mapped(X), y, family="binomial")
