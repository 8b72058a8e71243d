"""Heads: modules that map the point of expansion to ``(k1, k2, factor)``.

The layer calls ``head(point, *extras)`` with ``point`` of shape ``(B, m)``, and builds
``Σ = k1·JJᵀ + k2·Tr(H_i H_j) + factor·factorᵀ`` from ``k1`` and ``k2`` ``(B,)`` and ``factor``
``(B, n, r)``. None leaves a term out. Any module with that signature is a head. It may also have

- ``order``: the highest derivative that it uses, 0, 1 or 2, so that the layer skips the others;
- ``initialize(expansion, target)``, which ``SpatialVariance.initialize`` calls.
"""

from .expansion import Expansion
from .learned import CholeskyHead, Coefficients, DiagonalHead, SpatialVarianceHead
from .propagation import PropagationHead

__all__ = [
    "CholeskyHead",
    "Coefficients",
    "DiagonalHead",
    "Expansion",
    "PropagationHead",
    "SpatialVarianceHead",
]
