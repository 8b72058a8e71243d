"""How the estimator trains: the mean, then the covariance with the mean, then the shrinkage."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._distributions.gaussian import Gaussian
from .._distributions.statistics import centre_and_spread, drop_outliers, second_moment
from .._heads import DiagonalHead, Expansion
from .._layer import SpatialVariance
from ..training import Batches, Learner, Record, train
from ._heads import Head, ShrunkHead
from ._networks import MeanNetwork, square_root
from ._wasserstein import WassersteinHead, pseudo_label_roots

_ROWS_AT_ONCE = 2048
_START_ROWS = 8192
_CLIP_NORM = 5.0
_WEIGHT_DECAY = 0.01
_STEPS_PER_EPOCH = 12  # sets the default batch size, within _BATCH_SIZES
_BATCH_SIZES = (64, 256)
_AVERAGED_EPOCHS = 3

#: The loss of each row at the given indices.
RowLoss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Task:
    """The rows, in the layer's units, and the settings of one fit."""

    x: Tensor
    y: Tensor
    training: Tensor
    validation: Tensor
    learning_rate: float
    batch_size: int | None
    max_epochs: int
    patience: int
    cache_limit: float
    seed: int
    verbose: bool


def split_rows(x: Tensor, y: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Training and validation rows, in random order. Each target is seen in training.

    A row with a gross outlier among its inputs is in neither: no loss would bound its leverage.
    """
    centre, spread = centre_and_spread(x)
    reach = ((x - centre) / spread.where(spread > 0, math.inf)).abs().amax(1, keepdim=True)
    usual = ~drop_outliers(reach)[:, 0].isnan()
    order = torch.randperm(len(y)).to(y.device)
    needed = torch.zeros_like(usual)
    needed[(~y[order].isnan()).byte().argmax(0)] = True
    order = torch.cat((order[needed], order[~needed & usual[order]]))
    held = min(max(round(fraction * len(order)), 1), len(order) - max(int(needed.sum()), 2))
    return order[:-held], order[-held:]


def limit_targets(y: Tensor) -> Tensor:
    """Pull in outliers so gross that their squares would overflow. They stay gross."""
    centre, spread = centre_and_spread(y)
    return y.clamp(centre - 1e6 * spread, centre + 1e6 * spread)


def fit_mean(mean: MeanNetwork, task: Task) -> Record:
    """Generalised least squares, with a loss that turns linear far out (pseudo-Huber)."""
    x, y, n = task.x, task.y, task.y.shape[1]
    moment = mean.start(x, y)
    moment = moment + (1e-6 * moment.diagonal() + _resolution(y).square()).diag()
    lower = torch.linalg.cholesky(moment)
    squared_distance = _squared_distance(x, y, mean, lower)
    knee = 9.0 * n

    def loss(rows: Tensor) -> Tensor:
        return knee * (1 + squared_distance(rows).double() / knee).sqrt()

    return _run("mean", mean, loss, task)


def fit_covariance(layer: SpatialVariance, task: Task, kind: str, joint: bool) -> Record:
    """Train ``layer.head`` by likelihood, and with ``joint`` the mean too. Then shrink it.

    The terms come from a network that no longer changes, so they are computed once.
    """
    head, x, y = cast(Head, layer.head), task.x, task.y
    if layer.input_variance is not None:
        layer.input_variance.copy_(centre_and_spread(x)[1].square())
    fixed = _expansions(layer, head.order, task)
    sample = task.training[:_START_ROWS]
    layer.initialize(fixed(sample), y[sample])
    varies = centre_and_spread(y[sample])[1] > 0
    head.floor_scale.clamp_(min=(_resolution(y[sample]) * varies).to(head.floor_scale.dtype))
    head.least_scale.copy_(head.floor_scale)  # The mean already fits, so the floor need not sink.
    head.follows.zero_()

    def expand(rows: Tensor) -> Expansion:
        cached = fixed(rows)
        return dataclasses.replace(cached, mean=layer.model(x[rows])) if joint else cached

    def nll(rows: Tensor) -> Tensor:
        return -layer(expand(rows)).log_prob(y[rows])

    loss = _soften(nll, task, leeway=2)
    if isinstance(head, WassersteinHead):
        roots = pseudo_label_roots(x, y, task.training, head.base)

        def loss(rows: Tensor) -> Tensor:
            return head.bound(x[rows], roots[rows])

    trained = nn.ModuleList([head, cast(nn.Module, layer.model)]) if joint else head
    record = _run(f"{kind} covariance", trained, loss, task)
    with torch.no_grad():
        layer.head = _shrink(head, expand, task)
    return record


def _resolution(y: Tensor) -> Tensor:
    """The standard deviation below which rounding, not noise, is what a residual shows."""
    spread = centre_and_spread(y)[1]
    return 100 * torch.finfo(y.dtype).eps * spread.where(spread > 0, 1.0)


def _squared_distance(x: Tensor, y: Tensor, mean: nn.Module, lower: Tensor) -> RowLoss:
    """``rᵀΣ⁻¹r`` over the observed targets, for ``Σ = lower·lowerᵀ``."""
    if not y.isnan().any():
        whiten = torch.linalg.inv(lower).T.to(y.dtype)
        return lambda rows: ((y[rows] - mean(x[rows])) @ whiten).square().sum(1)
    covariance = lower @ lower.T

    def log_prob(residual: Tensor) -> Tensor:
        return Gaussian(torch.zeros_like(residual), covariance).log_prob(residual)

    peak = torch.cat([log_prob(0 * chunk) for chunk in y.split(_ROWS_AT_ONCE)])
    return lambda rows: 2 * (peak[rows] - log_prob(y[rows] - mean(x[rows])))


def _expansions(layer: SpatialVariance, terms: int, task: Task) -> Callable[[Tensor], Expansion]:
    """The model's outputs and terms at some rows: from a cache, unless that is too large."""
    rows, n = task.y.shape
    if rows * terms * n * n * 8 <= task.cache_limit:
        return layer.precompute(task.x).__getitem__
    return lambda index: layer.precompute(task.x[index])


def _evaluate(loss: RowLoss, rows: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([loss(chunk) for chunk in rows.split(_ROWS_AT_ONCE)]).double()


def _soften(nll: RowLoss, task: Task, leeway: float) -> RowLoss:
    """Let the loss grow logarithmically from ``leeway·(n + 10)`` nats above a typical row's."""
    width = leeway * (task.y.shape[1] + 10)
    knee = float(_evaluate(nll, task.training[:_ROWS_AT_ONCE]).median()) + width

    def loss(rows: Tensor) -> Tensor:
        value = nll(rows)
        return value.clamp(max=knee) + width * ((value - knee).relu() / width).log1p()

    return loss


def _run(name: str, module: nn.Module, loss: RowLoss, task: Task) -> Record:
    size = task.batch_size or int(np.clip(len(task.training) // _STEPS_PER_EPOCH, *_BATCH_SIZES))
    batches = Batches(task.training, batch_size=size, seed=task.seed)
    learner = Learner(
        module,
        lambda rows: loss(rows).mean(),
        lr=task.learning_rate,
        weight_decay=_WEIGHT_DECAY,
        validate=lambda: _evaluate(loss, task.validation).mean(),
        patience=task.patience,
        clip_norm=_CLIP_NORM,
        average=_AVERAGED_EPOCHS * len(batches),
    )
    with tqdm(total=task.max_epochs, desc=name, unit="epoch", disable=not task.verbose) as bar:
        train([learner], batches, task.max_epochs, on_epoch=lambda _: bar.update())
        bar.total = bar.n
    return learner.record


def _shrink(head: Head, expand: Callable[[Tensor], Expansion], task: Task) -> ShrunkHead:
    """Choose on the validation rows how much of Σ is the head's, and how much is constant."""
    shrunk = ShrunkHead(head)
    everything = torch.cat((task.validation, task.training))[:_START_ROWS]
    moment = second_moment((task.y[everything] - expand(everything).mean).double())
    diagonal = isinstance(head, DiagonalHead)
    shrunk.anchor.copy_(moment.diagonal().sqrt().diag() if diagonal else square_root(moment))
    rows = task.validation[:_ROWS_AT_ONCE]
    seen, y = expand(rows), task.y[rows]
    coefficients = head(seen.point)

    def nll(_: Tensor) -> Tensor:
        k1, k2, factor = shrunk.shrink(coefficients)
        terms = (k1, seen.jacobian_gram, k2, seen.hessian_gram)
        return -Gaussian.from_terms(seen.mean, *terms, factor).log_prob(y)

    loss = _soften(nll, task, leeway=20)  # Guarding against rare rows is what shrinkage is for.

    def objective(logs: np.ndarray) -> float:
        shrunk.weights.copy_(torch.from_numpy(np.exp(logs)))
        return float(loss(rows).double().mean())

    simplex = np.log([[1.0, 0.05], [0.6, 0.4], [1.3, 0.01]])
    options = {"initial_simplex": simplex, "maxfev": 30, "fatol": 1e-3, "xatol": math.inf}
    best = minimize(objective, simplex[0], method="Nelder-Mead", options=options).x
    objective(best)
    return shrunk
