import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import expit

import jaxglm
from jaxglm.analysis.spectra import sharpness, spectrum

SIZE = 2000


def network(w, data):
    X, y = data
    return ((jnp.tanh(X @ w["hidden"]) @ w["out"] - y) ** 2).mean()


def network_problem(width):
    rng = np.random.default_rng(0)
    w = {"hidden": rng.normal(size=(4, width)), "out": rng.normal(size=width) / width}
    data = rng.normal(size=(30, 4)), rng.normal(size=30)
    flat, unravel = ravel_pytree(w)
    return w, data, np.asarray(jax.jit(jax.hessian(lambda flat: network(unravel(flat), data)))(flat))


def reflected(w, data):
    """A quadratic with the given eigenvalues, whose Hessian is not diagonal."""
    eigenvalues, mirrors = data
    for mirror in mirrors.T:
        w = jnp.fft.fft(mirror * w).real - jnp.fft.fft(mirror * w).imag
    return (eigenvalues * w**2).sum() / 2 / len(w) ** 2


def spectrum_of(eigenvalues, **options):
    mirrors = np.random.default_rng(0).choice([-1.0, 1.0], (SIZE, 2))
    return spectrum(reflected, np.zeros(SIZE), data=(eigenvalues, mirrors), **options)


@pytest.mark.parametrize(("width", "exact"), [(3, True), (220, False)])
def test_the_spectrum_matches_a_dense_eigendecomposition(x64, width, exact):
    w, data, hessian = network_problem(width)
    found, values = spectrum(network, w, data=data, k=3), np.linalg.eigvalsh(hessian)
    assert found.exact == exact == ("estimated" not in str(found))
    np.testing.assert_allclose(found.largest, values[::-1][:3], rtol=1e-8)
    np.testing.assert_allclose(found.smallest, values[:3], rtol=1e-8)
    for ends, vectors in [(found.largest, found.largest_vectors), (found.smallest, found.smallest_vectors)]:
        rows = np.hstack([vectors["hidden"].reshape(3, -1), vectors["out"]])
        np.testing.assert_allclose(rows @ hessian, ends[:, None] * rows, atol=1e-6)
        np.testing.assert_allclose(rows @ rows.T, np.eye(3), atol=1e-9)
    assert found.trace == pytest.approx(values.sum(), abs=4 * found.trace_error + 1e-9)
    assert found.negative == pytest.approx((values < -1e-12).sum(), abs=3 * found.negative_error)
    assert found.counts.sum() == pytest.approx(len(values))


def test_ten_negative_eigenvalues_among_two_thousand():
    eigenvalues = np.append(np.full(10, -1.0), np.linspace(0.5, 2, SIZE - 10))
    found = spectrum_of(eigenvalues)
    np.testing.assert_allclose(found.smallest, -1)
    np.testing.assert_allclose(found.largest, eigenvalues[::-1][:5], rtol=1e-6)
    assert found.negative == pytest.approx(10, abs=1.5)
    assert 0 < found.negative_error < 1
    assert found.counts[found.eigenvalues > 1.25].sum() == pytest.approx(995, rel=0.03)
    ax = found.plot()
    assert "of 2,000 negative (estimated)" in ax.get_title()
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(SIZE)


@pytest.mark.parametrize("values", [[0.0], [-3.0], [0, 0, 0, 1e-30], [1e30, 2e30]])
def test_few_distinct_eigenvalues(values):
    found, scale = spectrum_of(np.resize(values, SIZE)), np.abs(values).max()
    np.testing.assert_allclose([found.smallest, found.largest], [[min(values)] * 5, [max(values)] * 5], 0, scale / 1e9)
    assert found.negative == pytest.approx(SIZE * (min(values) < 0))


def test_few_products_give_honest_errors():
    eigenvalues = np.append(np.linspace(0, 1, SIZE - 1), 3)
    found = spectrum_of(eigenvalues, products=50)
    assert found.largest_errors[0] < found.smallest_errors[0] / 10
    assert 0 < found.smallest[0] <= found.smallest_errors[0]
    assert 3 - found.largest_errors[0] <= found.largest[0] <= 3


@pytest.mark.parametrize("columns", [3, 1100])
def test_the_spectrum_of_an_objective(rng, columns):
    X, y, weights = rng.normal(size=(40, columns)), rng.integers(2, size=40), rng.integers(3, size=40)
    w = rng.normal(size=columns) / columns
    found = spectrum(jaxglm.objective(X, y, family="binomial", weights=weights, l2=0.1), w)
    curvature = weights * expit(X @ w) * expit(-X @ w) / weights.sum()
    values = np.linalg.eigvalsh(X.T * curvature @ X) + 0.1
    np.testing.assert_allclose([found.smallest, found.largest], [values[:5], values[::-1][:5]])


@pytest.mark.parametrize("width", [3, 30])
def test_sharpness_is_pure(x64, width):
    w, data, hessian = network_problem(width)

    def scaled(scale):
        return sharpness(lambda w, data: scale * network(w, data), w, data=data)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(scaled)))(jnp.array([2.0, -1.0]))
    lowest, highest = np.linalg.eigvalsh(hessian)[[0, -1]]
    np.testing.assert_allclose([values, slopes], [[2 * highest, -lowest], [highest, lowest]], rtol=1e-8)


def test_sharpness_is_the_largest_and_not_the_largest_in_size():
    found = jax.vmap(lambda c: sharpness(lambda w: c * w @ w, jnp.ones(100)))(jnp.array([-2.0, 0.0, jnp.nan]))
    np.testing.assert_allclose(found, [-4, 0, np.nan], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"k": 0}, "whole number"), ({"f": jnp.linalg.norm}, "Move w"), ({"f": lambda w: jnp.log(w - 1).sum()}, "domain")],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        spectrum(**{"f": jnp.sum, "w": jnp.zeros(2)} | options)


@pytest.mark.parametrize(("f", "message"), [(jnp.square, "one number"), (np.exp, "jax.numpy"), (3, "Pass a function")])
@pytest.mark.parametrize("instrument", [spectrum, sharpness])
def test_what_is_no_loss_is_refused(instrument, f, message):
    with pytest.raises(jaxglm.InputError, match=message):
        instrument(f, jnp.ones(2))
