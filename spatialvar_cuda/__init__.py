"""A full covariance per sample for any PyTorch regression model."""

from . import _pytree  # noqa: F401
from ._expansion import Expansion
from ._gaussian import Gaussian
from ._heads import CholeskyHead, DiagonalHead, PropagationHead, SpatialVarianceHead
from ._layer import SpatialVariance
from ._losses import beta_nll, diagonal_nll, faithful_loss, gaussian_nll
from ._metrics import cmae
from .kernels import hessian_gram, jacobian_gram, spatial_covariance
from .taylor import Curvature, curvature, explain, register_rule

__all__ = [
    "CholeskyHead",
    "Curvature",
    "DiagonalHead",
    "Expansion",
    "Gaussian",
    "PropagationHead",
    "SpatialVariance",
    "SpatialVarianceHead",
    "beta_nll",
    "cmae",
    "curvature",
    "diagonal_nll",
    "explain",
    "faithful_loss",
    "gaussian_nll",
    "hessian_gram",
    "jacobian_gram",
    "register_rule",
    "spatial_covariance",
]
