"""Fused kernels, each with a plain PyTorch twin. See docs/kernels.md."""

from ._backend import Backend, Choice, choose_backend
from ._contraction.op import contraction
from ._gram.function import gram, hessian_gram, jacobian_gram, spatial_covariance
from ._jet.op import jet_activation

__all__ = [
    "Backend",
    "Choice",
    "choose_backend",
    "contraction",
    "gram",
    "hessian_gram",
    "jacobian_gram",
    "jet_activation",
    "spatial_covariance",
]
