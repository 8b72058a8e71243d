"""Train one method on a group of trials, and turn each into a record."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..._layer import SpatialVariance
from ...taylor import curvature
from ..common.methods import (
    METHODS,
    Layout,
    PaperHead,
    baseline_covariance,
    baseline_loss,
    spatial_loss,
)
from ..common.results import Record, environment
from .networks import ResidualNetwork
from .problems import Problem, Settings
from .scores import Predictor, evaluate, true_prediction
from .stack import Stack, train_stack

#: Fitted by ``SpatialVarianceRegressor`` with its own defaults: method name to ``covariance=``.
ESTIMATORS = {"constant": "constant", "wasserstein": "wasserstein", "estimator": "spatial"}


@dataclass(frozen=True)
class Architecture:
    """The two networks of a trial with ``m`` inputs and ``n`` targets."""

    m: int
    layout: Layout

    @property
    def width(self) -> int:
        return 50 if self.layout.univariate else self.layout.size

    @property
    def blocks(self) -> int:
        return 2 if self.layout.univariate else 5

    @property
    def weights(self) -> int:
        """About how many both networks have."""
        return (4 * self.blocks + 1) * self.width**2

    def build(self, seed: int) -> list[ResidualNetwork]:
        """The mean network and the covariance network, which depend on ``seed`` alone."""
        activation = nn.Tanh if self.layout.univariate else nn.ELU
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return [
                ResidualNetwork(self.m, outputs, self.width, self.blocks, activation)
                for outputs in (self.layout.n, self.layout.size)
            ]


def run_trials(
    method: str,
    problems: Sequence[Problem],
    architecture: Architecture,
    settings: Settings,
    device: torch.device,
    cuda_graph: bool = True,
    advance: Callable[[float], object] = lambda fraction: None,
) -> Sequence[Record]:
    """One record for each of ``problems``, which must have the same shapes."""
    start = time.process_time()
    if method in METHODS:
        records = _run_stack(method, problems, architecture, settings, device, cuda_graph, advance)
    else:
        records = [_run_reference(method, problem) for problem in problems]
    shared = {
        "cpu_seconds": round((time.process_time() - start) / len(problems), 3),
        "environment": environment(device),
    }
    return [
        {"seed": problem.seed, **problem.details, **record, **shared}
        for problem, record in zip(problems, records, strict=True)
    ]


def _run_stack(
    method: str,
    problems: Sequence[Problem],
    architecture: Architecture,
    settings: Settings,
    device: torch.device,
    cuda_graph: bool,
    advance: Callable[[float], object],
) -> list[Record]:
    layout = architecture.layout
    count = 1 if method == "mse" else 2
    trials = [
        [network.to(device).eval() for network in architecture.build(problem.seed)[:count]]
        for problem in problems
    ]
    stack = Stack(trials)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        mean, *outputs = stack(x)
        if method == "spatial":
            terms = [curvature(trial[0], rows) for trial, rows in zip(trials, x, strict=True)]
            grams = (torch.stack(term) for term in zip(*terms, strict=True))
            return spatial_loss(layout, y - mean, outputs[0], *grams).sum(1)
        return baseline_loss(method, layout, y - mean, outputs[0] if outputs else None).sum(1)

    x, y = (torch.stack([p.rows["train"][i] for p in problems]).to(device) for i in range(2))
    histories = train_stack(
        stack,
        loss,
        x,
        y,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        lr=settings.lr,
        seed=settings.seed,
        cuda_graph=cuda_graph,
        on_epoch=lambda: advance(1 / settings.epochs),
    )
    records = []
    for problem, networks, losses in zip(problems, trials, histories, strict=True):
        record: Record = {"diverged": f"the loss was not finite in epoch {len(losses) + 1}"}
        if len(losses) == settings.epochs:
            record = evaluate(_predictor(method, layout, networks, device), problem)
        records.append({**record, "losses": losses})
    return records


def _predictor(
    method: str, layout: Layout, networks: Sequence[ResidualNetwork], device: torch.device
) -> Predictor:
    def baseline(x: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [network(x.to(device)) for network in networks]
        return outputs[0], baseline_covariance(method, layout, outputs[-1])

    def spatial(x: Tensor) -> tuple[Tensor, Tensor]:
        head = PaperHead(networks[1], layout)
        prediction = SpatialVariance(networks[0], x.shape[1], layout.n, head=head)(x.to(device))
        return prediction.mean, prediction.covariance_float64

    return spatial if method == "spatial" else baseline


def _run_reference(method: str, problem: Problem) -> Record:
    if method == "truth":
        assert problem.truth is not None
        return evaluate(partial(true_prediction, problem.truth), problem)
    from ...estimator import SpatialVarianceRegressor  # only held-out runs need scikit-learn

    estimator = SpatialVarianceRegressor(covariance=ESTIMATORS[method], random_state=problem.seed)
    estimator.fit(*(part.double().numpy() for part in problem.rows["train"]))

    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        prediction = estimator.predict_distribution(x.double().numpy())
        return prediction.mean, prediction.covariance_float64

    return evaluate(predict, problem)
