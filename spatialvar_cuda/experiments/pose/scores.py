"""Predictions for a run's people, and their scores in the units of the paper's Table 3."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._distributions.gaussian import Gaussian
from ..._distributions.losses import gaussian_nll
from ..._distributions.statistics import second_moment
from ...pose import Crops, PoseModel, Skeleton, pck
from ..common.ranks import Ranks
from ..common.results import TrialRecord
from .data import plain_batches
from .settings import PAPER

# Relative to each variance. Keeps a constant covariance positive definite on very few people.
_RIDGE = 1e-6


class Predictions(NamedTuple):
    """Float64 on the CPU, scaled so that a person is as large as in the paper's heatmaps.

    Attributes:
        mean, target: ``(N, 2·J)``. ``target`` is NaN where unlabelled.
        covariance: ``(N, 2·J, 2·J)``, or one for all.
    """

    mean: Tensor
    covariance: Tensor
    target: Tensor


def _unit(crops: Crops) -> float:
    """The paper's heatmap pixels in one of ours."""
    return PAPER.hourglass.heatmap_size / PAPER.margin * crops.margin / crops.heatmap_size


@torch.no_grad()
def predict(model: PoseModel, crops: Crops, batch_size: int, ranks: Ranks) -> Predictions:
    """Each rank predicts its share, without mixed precision, and all get the whole."""
    unit, mine = _unit(crops), []
    for images, joints in plain_batches(crops, batch_size, ranks):
        dist = model(images)
        batch = (unit * dist.mean, unit**2 * dist.covariance_float64, unit * joints.flatten(1))
        mine.append([tensor.cpu().double() for tensor in batch])
    batches = [batch for share in ranks.gather(mine) for batch in share]
    return Predictions(*map(torch.cat, zip(*batches, strict=True)))


def with_constant_covariance(parts: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """The same means, with the covariance of the training residuals for everybody."""
    moment = second_moment(parts["train"].target - parts["train"].mean)
    moment = moment + _RIDGE * moment.diagonal().diag()
    return {name: part._replace(covariance=moment) for name, part in parts.items()}


def average_pose(parts: Mapping[str, Crops]) -> dict[str, Predictions]:
    """Always the training set's mean position of each joint in its crop."""
    targets = {name: _unit(c) * c.joints().flatten(1).double() for name, c in parts.items()}
    mean = targets["train"].nanmean(0).nan_to_num(0.0)
    identity = torch.eye(len(mean), dtype=mean.dtype)
    return with_constant_covariance(
        {name: Predictions(mean.expand_as(y), identity, y) for name, y in targets.items()}
    )


def evaluate(parts: Mapping[str, Predictions], skeleton: Skeleton) -> TrialRecord:
    """A record's ``scores`` by part and ``joints`` by name and part, or why it ``diverged``.

    The overall CMAE, error and PCK are means over the joints. A joint that nobody in a part has
    labelled has no entry there.
    """
    record: TrialRecord = {
        "diverged": None,
        "scores": {},
        "joints": {n: {} for n in skeleton.names},
    }
    for part, (mean, covariance, target) in parts.items():
        predicted, joints = mean.unflatten(1, (-1, 2)), target.unflatten(1, (-1, 2))
        try:
            dist = Gaussian(mean, covariance)
            nll = float(gaussian_nll(mean, dist, target))
            by_joint = {
                "cmae": dist.conditional_errors(target, group_size=2).nanmean(0),
                "error": (predicted - joints).norm(dim=-1).nanmean(0),
                "pck": 100 * pck(predicted, joints, skeleton).nanmean(0),
            }
        except ValueError as error:
            return {"diverged": f"the prediction cannot be scored: {error}"}
        if not math.isfinite(nll):
            return {"diverged": "a score is not finite"}
        overall = {score: values.nanmean() for score, values in by_joint.items()}
        record["scores"][part] = _present(overall) | {"nll": nll}
        for index, name in enumerate(skeleton.names):
            record["joints"][name][part] = _present({s: v[index] for s, v in by_joint.items()})
    return record


def _present(scores: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: float(value) for name, value in scores.items() if not value.isnan()}
