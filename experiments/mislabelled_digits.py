"""Find wrong labels among handwritten digits, by differentiating a validation loss with respect to each row's weight.

The data are Alpaydin and Kaynak's 8 × 8 digits from the UCI repository, as scikit-learn ships them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxglm
from experiments import Result, panels

TRAINING, VALIDATION, WRONG = 1000, 400, 100


def run() -> Result:
    rng = np.random.default_rng(0)
    pixels, digits = load_digits(return_X_y=True)
    train, validate, test = np.split(rng.permutation(len(digits)), [TRAINING, TRAINING + VALIDATION])
    X, is_wrong = pixels / 16, np.arange(TRAINING) < WRONG
    labels = (digits[train] + is_wrong * rng.integers(1, 10, TRAINING)) % 10
    held_out = jaxglm.objective(X[validate], digits[validate], family="multinomial", intercept=True)

    def validation_loss(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        f = jaxglm.objective(X[train], labels, family="multinomial", weights=weights, l2=1e-3, intercept=True)
        w = jaxglm.newton(f, jnp.zeros((65, 10))).params
        return held_out(w), w

    influence = jax.jit(jax.grad(validation_loss, has_aux=True))
    harm, before = influence(np.ones(TRAINING))
    suspects = np.argsort(-harm)
    _, after = influence(1.0 * ~np.isin(np.arange(TRAINING), suspects[:WRONG]))

    figure, (found, gallery) = panels(2)
    found.plot(np.arange(1, TRAINING + 1), is_wrong[suspects].cumsum(), label="by the derivative")
    found.plot([0, TRAINING], [0, WRONG], color="0.6", linestyle=":", label="at random")
    found.set(xlabel="rows checked", ylabel=f"wrong labels found, of {WRONG}", title="Checking the most harmful first")
    found.legend(fontsize="small")
    for place, row in enumerate(suspects[:20]):
        left, top = 10 * (place % 5), 12 * (place // 5)
        gallery.imshow(X[train[row]].reshape(8, 8), "gray_r", extent=(left, left + 8, top + 8, top))
        gallery.text(left + 4, top + 10.5, f"labelled {labels[row]}", ha="center", fontsize="x-small")
    gallery.set(xlim=(-1, 49), ylim=(48, -1), title="The 20 most harmful rows")
    gallery.axis("off")
    return figure, {
        "wrong_among_the_first_100": is_wrong[suspects[:WRONG]].sum(),
        "wrong_among_the_first_200": is_wrong[suspects[: 2 * WRONG]].sum(),
        "test_loss_before": jaxglm.objective(X[test], digits[test], family="multinomial", intercept=True)(before),
        "test_loss_after": jaxglm.objective(X[test], digits[test], family="multinomial", intercept=True)(after),
    }
