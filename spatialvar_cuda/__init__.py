"""A full covariance per sample for any PyTorch regression model."""

from ._expansion import Expansion
from ._gaussian import Gaussian
from ._heads import CholeskyHead, DiagonalHead, PropagationHead, SpatialVarianceHead
from ._losses import beta_nll, diagonal_nll, faithful_loss, gaussian_nll
from ._metrics import cmae

__all__ = [
    "CholeskyHead",
    "DiagonalHead",
    "Expansion",
    "Gaussian",
    "PropagationHead",
    "SpatialVarianceHead",
    "beta_nll",
    "cmae",
    "diagonal_nll",
    "faithful_loss",
    "gaussian_nll",
]
