"""Naive Bayes as pure functions of class statistics, on NumPy or JAX arrays.

Statistics are classes × columns. A linear event model has log P(x | c) = bias[c] + slopes[c]·x, up to a term that
all classes share. Adding the log priors gives the scores, and their softmax is the posterior.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxglm.arrays import Array, matmul, namespace


class Linear(NamedTuple):
    bias: Array  # (classes,)
    slopes: Array  # (classes, columns)


def bernoulli(present: Array, sizes: Array, smoothing: Array) -> Linear:
    """Column j is 1 with probability θ = (present + α)/(size + 2α), from the rows of each class that have it.

    >>> np.exp(bernoulli(np.array([[2.0]]), np.array([2.0]), 1.0).slopes).round(6).tolist()  # the odds
    [[3.0]]
    """
    xp = namespace(present, sizes, smoothing)
    log_absent = xp.log(xp.maximum(sizes[:, None] - present, 0) + smoothing)
    bias = (log_absent - xp.log(sizes + 2 * smoothing)[:, None]).sum(axis=1)
    return Linear(bias, xp.log(present + smoothing) - log_absent)


def multinomial(counts: Array, smoothing: Array) -> Linear:
    """Each event falls in column j with probability θ = (count + α)/(the class's total + pα).

    >>> np.exp(multinomial(np.array([[2.0, 0.0]]), 1.0).slopes).round(6).tolist()
    [[0.75, 0.25]]
    """
    smoothed = counts + smoothing
    xp = namespace(smoothed)
    totals = smoothed.sum(axis=1)
    return Linear(xp.zeros_like(totals), xp.log(smoothed / totals[:, None]))


def categorical(counts: Array, sizes: Array, smoothing: Array) -> Linear:
    """One variable, with a column for each level but its baseline, which has the rest of each class's rows.

    >>> np.exp(categorical(np.array([[1.0, 3.0]]), np.array([4.0]), 1.0).slopes).round(6).tolist()
    [[2.0, 4.0]]
    """
    xp = namespace(counts, sizes, smoothing)
    rest = xp.maximum(sizes - counts.sum(axis=1), 0)
    logs = multinomial(xp.column_stack([rest, counts]), smoothing).slopes
    return Linear(logs[:, 0], logs[:, 1:] - logs[:, :1])


def pooled_gaussian(means: Array, variances: Array) -> Linear:
    """Column j is normal with a mean for each class and one variance, of shape (columns,).

    >>> pooled_gaussian(np.array([[0.0], [4.0]]), np.array([2.0])).slopes.tolist()
    [[0.0], [2.0]]
    """
    # Relative to the first class, or the squares of large means would cancel.
    slopes = (means - means[0]) / variances
    return Linear(-(slopes * (means + means[0])).sum(axis=1) / 2, slopes)


def gaussian(X: Array, means: Array, variances: Array) -> Array:
    """log P(x | c) + (p/2) log 2π, as (rows, classes), where each class has its own means and variances.

    >>> gaussian(np.array([[1.0]]), np.array([[0.0], [4.0]]), np.ones((2, 1))).tolist()
    [[-0.5, -4.5]]
    """
    xp = namespace(X, means, variances)

    def distances(moments: tuple[Array, Array]) -> Array:
        return matmul((X - moments[0]) ** 2, 1 / moments[1]) + xp.log(moments[1]).sum()

    if xp is np:
        return np.stack([distances(moments) for moments in zip(means, variances, strict=True)]).T / -2
    return jax.lax.map(distances, (means, variances)).T / -2
