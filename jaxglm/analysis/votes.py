"""The nearest-neighbour vote, as a pure function of distances, on NumPy or JAX arrays."""

from jaxglm.arrays import Array, namespace

# Distances this close, relatively, are tied: 0.3 − 0.2 and 0.2 − 0.1 differ only by rounding.
TIE = 1e-12


def vote(distances: Array, labels: Array, *, k: int, n_classes: int, by_distance: bool = False) -> Array:
    """The classes' shares of the vote, (queries, classes), from distances of shape (queries, rows).

    `labels` holds each row's class index, as (rows,) or (queries, rows). A row inside the k-th distance has one
    vote, and the rows at that distance share the votes that are left. `by_distance` divides each vote by its
    distance; rows at distance 0 then take all.

    >>> import jax.numpy as jnp
    >>> vote(jnp.array([[1.0, 2.0, 2.0]]), jnp.array([0, 0, 1]), k=2, n_classes=2).tolist()
    [[0.75, 0.25]]
    """
    xp = namespace(distances, labels)
    ordered = xp.sort(distances, axis=1)
    last = ordered[:, k - 1 : k]
    tied = abs(distances - last) <= TIE * last
    inside = (distances < last) & ~tied
    # Counted in whole parts of a vote, so that an even split is exact.
    parts = xp.where(inside, tied.sum(axis=1, keepdims=True), xp.where(tied, k - inside.sum(axis=1, keepdims=True), 0))
    votes = parts.astype(distances.dtype)
    if by_distance:
        reach = xp.where(tied, last, distances)
        votes = votes * xp.where(reach > 0, ordered[:, :1] / xp.where(reach > 0, reach, 1), 1)
    cells = xp.arange(len(votes))[:, None] * n_classes + labels
    size = {"minlength" if xp.__name__ == "numpy" else "length": len(votes) * n_classes}
    totals = xp.bincount(cells.ravel(), votes.ravel(), **size).reshape(len(votes), n_classes)
    return totals / totals.sum(axis=1, keepdims=True)
