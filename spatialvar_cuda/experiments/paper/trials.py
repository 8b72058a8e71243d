"""Train one method on a group of trials, and turn each into a record."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._layer import SpatialVariance
from ...taylor import curvature
from ..common.methods import METHODS, PaperHead
from ..common.results import TrialRecord
from .networks import NetworkPair
from .protocol import PaperSettings, TrialData
from .scores import evaluate, true_prediction
from .stack import TrialStack, train_stack

#: Fitted by ``SpatialVarianceRegressor`` with its own defaults: method name to ``covariance=``.
ESTIMATORS = {"constant": "constant", "wasserstein": "wasserstein", "estimator": "spatial"}


def run_trials(
    name: str,
    trials: Sequence[TrialData],
    pair: NetworkPair,
    settings: PaperSettings,
    device: torch.device,
    cuda_graph: bool = True,
    advance: Callable[[float], object] = lambda fraction: None,
) -> Sequence[TrialRecord]:
    """The method's record for each of ``trials``, which must have the same shapes."""
    if name not in METHODS:
        return [_run_reference(name, trial) for trial in trials]
    method, layout = METHODS[name], pair.layout
    count = 1 if method.covariance == "identity" else 2
    networks = [[each.to(device).eval() for each in pair.build(t.seed)[:count]] for t in trials]
    stack = TrialStack(networks)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        outputs, terms = stack(x), []
        if method.covariance == "spatial":
            by_trial = [curvature(own[0], rows) for own, rows in zip(networks, x, strict=True)]
            terms = [torch.stack(term) for term in zip(*by_trial, strict=True)]
        return method.loss(layout, y - outputs[0], outputs[-1], *terms).sum(1)

    x, y = (torch.stack([t.rows["train"][i] for t in trials]).to(device) for i in range(2))
    histories = train_stack(stack, loss, x, y, settings, cuda_graph, advance)
    records = []
    for trial, own, losses in zip(trials, networks, histories, strict=True):
        record: TrialRecord = {"diverged": f"the loss was not finite in epoch {len(losses) + 1}"}
        if len(losses) == settings.epochs:
            head = PaperHead(own[-1], layout, method.covariance)
            record = evaluate(SpatialVariance(own[0], pair.m, layout.n, head=head), trial, device)
        records.append({**record, "losses": losses})
    return records


def _run_reference(name: str, trial: TrialData) -> TrialRecord:
    if name == "truth":
        assert trial.truth is not None
        return evaluate(partial(true_prediction, trial.truth), trial)
    from ...estimator import SpatialVarianceRegressor  # only held-out runs need scikit-learn

    estimator = SpatialVarianceRegressor(covariance=ESTIMATORS[name], random_state=trial.seed)
    estimator.fit(*(part.double().numpy() for part in trial.rows["train"]))
    return evaluate(lambda x: estimator.predict_distribution(x.double().numpy()), trial)
