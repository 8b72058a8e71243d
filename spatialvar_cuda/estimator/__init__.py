"""The scikit-learn estimator and the verdict. Needs the ``estimator`` extra."""

from ._regressor import SpatialVarianceRegressor
from ._verdict import Difference, Verdict, compare

__all__ = ["Difference", "SpatialVarianceRegressor", "Verdict", "compare"]
