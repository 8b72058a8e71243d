"""The Wasserstein-bound baseline: regress ``Σ^½`` on the root of a pseudo-label.

From the follow-up to the Spatial Variance paper (ICLR 2025). The pseudo-label of a row is the
weighted covariance of the targets of its nearest inputs. Roots are taken in the units in which the
residual covariance is the identity, so that this head starts as well as the others do.
"""

import torch
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from .._distributions.gaussian import Gaussian
from .._distributions.statistics import centre_and_spread, drop_outliers, second_moment
from .._heads import CholeskyHead, Coefficients
from ._networks import symmetric_root

_NEIGHBOURS_PER_TARGET = 10
_MAX_REFERENCE_ROWS = 10_000  # keeps the search linear in the number of rows
_CHUNK_ELEMENTS = 2**22


class WassersteinHead(CholeskyHead):
    """``Σ = base·S²·baseᵀ`` above the floor, for a symmetric ``S`` that starts as the identity."""

    def _coefficients(self, raw: Tensor) -> Coefficients:
        n = self.out_features
        matrix = raw.unflatten(1, (n, n))
        factor = self.base + self.base @ (matrix + matrix.mT) / 2
        return None, None, torch.cat((factor, self.floor_scale.diag().expand_as(factor)), dim=2)

    def bound(self, point: Tensor, roots: Tensor) -> Tensor:
        """``‖S - roots‖²_F`` for each row."""
        factor = self(point)[2][:, :, : self.out_features]
        root = torch.linalg.solve_triangular(self.base, factor, upper=False)
        return (root - roots).square().sum((1, 2))


def pseudo_label_roots(x: Tensor, y: Tensor, reference: Tensor, base: Tensor) -> Tensor:
    """``(B, n, n)``, the root of each row's pseudo-label in the units ``base⁻¹·y``.

    Args:
        reference: The indices of the rows that may serve as neighbours, in random order.
    """
    n = y.shape[1]
    reference = reference[:_MAX_REFERENCE_ROWS]
    points = _whiten(x).cpu().numpy()
    targets = _fill(y[reference])
    targets = torch.linalg.solve_triangular(base.double(), targets.T, upper=False).T
    count = min(_NEIGHBOURS_PER_TARGET * n, len(reference))
    search = NearestNeighbors(n_neighbors=count).fit(points[reference.cpu().numpy()])
    step = max(1, _CHUNK_ELEMENTS // (count * n))
    roots = []
    for start in range(0, len(points), step):
        found = search.kneighbors(points[start : start + step])
        distance, index = (torch.from_numpy(array).to(y.device) for array in found)
        weights, near = (-distance).softmax(1)[:, :, None], targets[index]
        near = near - (weights * near).sum(1, keepdim=True)
        roots.append(symmetric_root((weights * near).mT @ near).to(base.dtype))
    return torch.cat(roots)


def _standardise(columns: Tensor) -> tuple[Tensor, Tensor]:
    centre, spread = centre_and_spread(columns)
    spread = spread.where(spread > 0, 1.0)
    return (columns.double() - centre) / spread, spread


def _correlation(standard: Tensor) -> Tensor:
    moment = second_moment(standard)
    moment.diagonal().add_(1e-6)
    return moment


def _whiten(x: Tensor) -> Tensor:
    """Coordinates in which Euclidean distance is Mahalanobis distance."""
    standard = _standardise(x)[0]
    lower = torch.linalg.cholesky(_correlation(standard))
    return torch.linalg.solve_triangular(lower, standard.T, upper=False).T


def _fill(y: Tensor) -> Tensor:
    """Centred targets, with conditional means in place of missing values and gross outliers."""
    standard, spread = _standardise(y)
    prior = Gaussian(torch.zeros_like(standard), _correlation(standard))
    return prior.condition(drop_outliers(standard)).mean * spread
