"""Curved fits from linear models: pass `polynomial(...)` or `kernel(...)` to `fit` as `features=`."""

from jaxglm.features.kernels import kernel
from jaxglm.features.mapping import with_features
from jaxglm.features.polynomials import polynomial

__all__ = ["kernel", "polynomial", "with_features"]
