"""Gram matrices and the assembly of the covariance."""

from torch import Tensor

from . import _twins
from ._backend import Backend


def gram(rows: Tensor, *, backend: Backend = "auto") -> Tensor:
    return _twins.gram(rows)


def jacobian_gram(jacobian: Tensor, *, backend: Backend = "auto") -> Tensor:
    return gram(jacobian, backend=backend).to(jacobian.dtype)


def hessian_gram(hessian: Tensor, *, backend: Backend = "auto") -> Tensor:
    return gram(hessian.flatten(2), backend=backend).to(hessian.dtype)


def spatial_covariance(
    jacobian: Tensor,
    hessian: Tensor,
    k1: Tensor,
    k2: Tensor,
    k3: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    out = k1.reshape(-1, 1, 1) * gram(jacobian) + k2.reshape(-1, 1, 1) * gram(hessian.flatten(2))
    return (out + k3).to(jacobian.dtype)
