"""Does a learned covariance gain anything on this table? One call, judged on held-out rows."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from torch import Tensor

from .._distributions.cmae import cmae
from .._distributions.gaussian import Gaussian
from .._distributions.statistics import centre_and_spread
from ..calibration import check_level, coverage
from ._heads import KINDS
from ._regressor import SpatialVarianceRegressor

# A gain counts if it exceeds both two standard errors and this many nats per target.
_LEAST_GAIN = 0.01
_MIN_TEST_ROWS = 10


class Difference(NamedTuple):
    """The mean of a difference over the same rows, and its standard error."""

    mean: float
    error: float

    def __str__(self) -> str:
        return f"{self.mean:+.3f} ± {self.error:.3f}"


class Verdict:
    """Scores of several predictions of the same held-out rows. ``print`` it.

    Args:
        predictions: By name. One must be ``"constant"``.
        target: ``(B, n)``, NaN where unobserved.
        level: The mass of the uncalibrated ellipsoids whose coverage is measured.
        unit: ``(n,)``, the unit of each target in CMAE. The default is its standard deviation.

    Attributes:
        nll, cmae, coverage: By name, averaged over the rows that have a target.
        estimators: By name, the fitted estimators behind the predictions of ``compare``.
    """

    def __init__(
        self,
        predictions: Mapping[str, Gaussian],
        target: Tensor,
        level: float = 0.9,
        unit: Tensor | float | None = None,
    ) -> None:
        if "constant" not in predictions:
            raise ValueError(f"predictions must include 'constant', got {list(predictions)}.")
        seen = _scored_rows(target)
        if unit is None:
            spread = centre_and_spread(target)[1]
            unit = spread.where(spread > 0, 1.0).to(target.dtype)
        self.predictions, self.target, self.level = dict(predictions), target, level
        self.estimators: dict[str, SpatialVarianceRegressor] = {}
        self._rows: dict[str, dict[str, Tensor]] = {"nll": {}, "cmae": {}}
        for name, dist in predictions.items():
            scaled = dist.affine(scale=1 / unit)
            errors = cmae(scaled.mean, scaled, target / unit, reduction="none")
            self._rows["nll"][name] = -dist.log_prob(target)[seen].detach().double()
            self._rows["cmae"][name] = errors[seen].detach().double()
        self.nll = {name: float(rows.mean()) for name, rows in self._rows["nll"].items()}
        self.cmae = {name: float(rows.mean()) for name, rows in self._rows["cmae"].items()}
        self.coverage = {name: coverage(dist, target, level) for name, dist in predictions.items()}

    def difference(self, name: str, baseline: str = "constant", score: str = "nll") -> Difference:
        """``name`` less ``baseline`` in ``"nll"`` or ``"cmae"``. Negative is better."""
        if score not in self._rows:
            raise ValueError(f"score must be 'nll' or 'cmae', got {score!r}.")
        paired = self._rows[score][name] - self._rows[score][baseline]
        return Difference(float(paired.mean()), float(paired.std()) / math.sqrt(len(paired)))

    def beats(self, name: str, baseline: str = "constant") -> bool:
        """Whether NLL is lower by over two standard errors, and by over 0.01 nats per target."""
        mean, error = self.difference(name, baseline)
        return -mean > max(2 * error, _LEAST_GAIN * self.target.shape[1])

    @property
    def best(self) -> str:
        """The method of lowest NLL among those that beat the constant, or else ``"constant"``."""
        return min(filter(self.beats, self.nll), key=self.nll.__getitem__, default="constant")

    @property
    def conclusion(self) -> str:
        """The result in words."""
        if self.best == "constant":
            return "Nothing was gained over a constant covariance on these rows."
        mean, error = self.difference(self.best)
        text = f"Best: {self.best}, {-mean:.2f} ± {error:.2f} nats ahead of a constant covariance."
        if not {"spatial", "cholesky"} <= self.nll.keys():
            return text
        if not self.beats("spatial", "cholesky"):
            return f"{text}\nThe two derivative terms add nothing to a Cholesky head here."
        mean, error = self.difference("spatial", "cholesky")
        return f"{text}\nThe two derivative terms add {-mean:.2f} ± {error:.2f} nats."

    def __str__(self) -> str:
        versus = "less constant"
        table = [("", "NLL", versus, "CMAE", versus, f"in {self.level:.0%} region")]
        for name in self.nll:
            nll, error = (
                "" if name == "constant" else str(self.difference(name, score=score))
                for score in self._rows
            )
            scores = f"{self.nll[name]:.3f}", nll, f"{self.cmae[name]:.3f}", error
            table.append((name, *scores, f"{self.coverage[name]:.1%}"))
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join((a.ljust(first), *map(str.rjust, rest, widths))) for a, *rest in table]
        count = len(self._rows["nll"]["constant"])
        note = f"{count} held-out rows; lower is better; ± is one paired standard error."
        return "\n".join((*lines, note, "", self.conclusion))

    __repr__ = __str__


def compare(
    X: ArrayLike,
    y: ArrayLike,
    estimator: SpatialVarianceRegressor | None = None,
    *,
    test: float | tuple[ArrayLike, ArrayLike] = 0.2,
    methods: Sequence[str] = KINDS,
    level: float = 0.9,
) -> Verdict:
    """Fit every kind of covariance from one shared mean, and score them on held-out rows.

    Args:
        estimator: Gives the settings, your own model among them. It is not changed.
        test: The share of rows to hold out at random, or ``(X_test, y_test)``. Pass the rows
            yourself for a time series or grouped data.
        methods: Values of the estimator's ``covariance``. ``"constant"`` is always included.
        level: As for ``Verdict``.
    """
    check_level(level)
    unknown = [method for method in methods if method not in KINDS]
    if unknown:
        raise ValueError(f"methods must be a list from {KINDS}, got {methods!r}.")
    shared = SpatialVarianceRegressor() if estimator is None else clone(estimator)
    if isinstance(test, tuple | list):
        X_test, y_test = test
    else:
        X, X_test, y, y_test = train_test_split(
            X, y, test_size=test, random_state=shared.random_state
        )
    mean = shared._fit_mean(X, y)
    target = shared._targets(y_test, shared._features(X_test))
    _scored_rows(target)
    fitted = {
        kind: copy.copy(shared).set_params(covariance=kind)._fit_covariance(mean)
        for kind in dict.fromkeys(("constant", *methods))
    }
    predictions = {kind: each.predict_distribution(X_test) for kind, each in fitted.items()}
    verdict = Verdict(predictions, target, level)
    verdict.estimators = fitted
    return verdict


def _scored_rows(target: Tensor) -> Tensor:
    seen = ~target.isnan().all(1)
    if seen.sum() < _MIN_TEST_ROWS:
        raise ValueError(
            f"A verdict needs at least {_MIN_TEST_ROWS} held-out rows with a target, "
            f"got {int(seen.sum())}."
        )
    return seen
