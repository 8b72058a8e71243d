"""A full covariance per sample for any PyTorch regression model."""

from . import _moved  # noqa: F401
from ._distributions import divergence as _divergence  # noqa: F401
from ._distributions import pytree as _pytree  # noqa: F401
from ._distributions.cmae import cmae
from ._distributions.gaussian import Gaussian
from ._distributions.losses import beta_nll, diagonal_nll, faithful_loss, gaussian_nll
from ._distributions.mixture import Mixture
from ._distributions.student import StudentT
from ._heads import CholeskyHead, DiagonalHead, Expansion, PropagationHead, SpatialVarianceHead
from ._layer import SpatialVariance
from .kernels import hessian_gram, jacobian_gram, spatial_covariance
from .taylor import Curvature, curvature, explain, register_rule

__all__ = [
    "CholeskyHead",
    "Curvature",
    "DiagonalHead",
    "Expansion",
    "Gaussian",
    "Mixture",
    "PropagationHead",
    "SpatialVariance",
    "SpatialVarianceHead",
    "StudentT",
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
