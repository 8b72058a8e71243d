"""The scikit-learn estimator."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data
from torch import Tensor, nn

from .._common.arguments import refuse_mps
from .._distributions.gaussian import Gaussian
from ..calibration import Conformal, Region
from ..training import Record
from . import _storage
from ._heads import KINDS
from ._networks import MeanNetwork, Units, working_dtype
from ._predictor import Architecture, Model, Predictor
from ._recipe import Task, fit_covariance, fit_mean, limit_targets, split_rows

Array = NDArray[np.float64]

#: The head predicts n² numbers per row, and each row is factorised at n³.
MAX_TARGETS = 256
_MIN_ROWS = 4


@dataclasses.dataclass(frozen=True)
class FittedMean:
    """The first half of a fit, which every kind of covariance shares."""

    architecture: Architecture
    units: Units
    mean: Model
    task: Task
    history: dict[str, Record]


class SpatialVarianceRegressor(RegressorMixin, BaseEstimator):
    """Multi-output regression with a full covariance per row, for tables in raw units.

    It fits the mean, computes both terms once, trains the covariance together with the mean by
    likelihood, and shrinks it toward a constant as far as validation rows ask for.
    A NaN in ``y`` is an unobserved target, and is marginalised exactly.

    Args:
        model: Your own ``torch`` module from ``(B, m)`` to ``(B, n)``. It is copied, never changed.
            The default is a SiLU network.
        frozen: ``model`` is trained already, takes and gives raw units, and is the mean as it
            stands. It may be a plain function. Otherwise ``model`` is trained on standardised
            inputs, to predict what a linear fit leaves over.
        covariance: ``"spatial"``, or a baseline under the same recipe: ``"cholesky"`` (without the
            two terms), ``"diagonal"``, ``"constant"`` or ``"wasserstein"``.
        hidden: The widths of the default network.
        learning_rate: That of AdamW.
        batch_size: By default it follows the number of rows.
        max_epochs: For each of the two stages.
        patience: A stage ends after this many epochs without a better validation score.
        validation_fraction: The share of rows held back for stopping and shrinkage.
        cache_limit: Terms that would take more bytes than this are computed for each batch anew.
        device: Where to train and to run the networks. The default network works in float32 on
            a GPU. Results are on the CPU.
        random_state: The seed. The global random state is left alone.
        verbose: Show progress bars.

    Attributes:
        predictor_: The fitted ``torch`` module. ``predictor_.layer`` is the ``SpatialVariance``.
        history_: The ``training.Record`` of each stage. It is not saved.
        conformal_: What ``calibrate`` found, or None.
        n_features_in_, feature_names_in_, n_outputs_, target_names_: As seen by ``fit``.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        frozen: bool = False,
        covariance: str = "spatial",
        hidden: Sequence[int] = (128, 128, 128),
        learning_rate: float = 3e-3,
        batch_size: int | None = None,
        max_epochs: int = 200,
        patience: int = 10,
        validation_fraction: float = 0.15,
        cache_limit: float = 2**31,
        device: str | torch.device = "cpu",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.frozen = frozen
        self.covariance = covariance
        self.hidden = hidden
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.cache_limit = cache_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def __getstate__(self) -> dict[str, Any]:
        """With the weights on the CPU, so that a pickle opens on a machine with no GPU."""
        state = dict(super().__getstate__())
        if "predictor_" in state and self.predictor_.device.type == "cuda":
            state["predictor_"] = copy.deepcopy(self.predictor_).place("cpu")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "predictor_" in state:
            device = _device(self.device)
            if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
                self.predictor_.place(device)

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to ``X`` ``(B, m)`` and ``y`` ``(B, n)`` or ``(B,)``."""
        return self._fit_covariance(self._fit_mean(X, y))

    def predict(self, X: ArrayLike) -> Array:
        """The mean, shaped like the ``y`` of ``fit``."""
        x = self._inputs(X)
        mean = self.predictor_.mean(x).numpy()
        return mean[:, 0] if self._flat else mean

    def predict_distribution(self, X: ArrayLike, observed: ArrayLike | None = None) -> Gaussian:
        """The ``Gaussian`` of each row, in raw units, in float64 on the CPU.

        Args:
            observed: Targets to condition on, NaN where unknown. The result's mean fills the gaps.
        """
        x = self._inputs(X)
        dist = self.predictor_(x)
        return dist if observed is None else dist.condition(self._targets(observed, x))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R² of the mean over each target's observed rows, averaged over the targets."""
        x = self._inputs(X)
        mean, target = self.predictor_.mean(x).numpy(), self._targets(y, x).numpy()
        weight = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(target[seen, i], mean[seen, i], sample_weight=weight[seen])
            for i, seen in enumerate(~np.isnan(target).T)
            if seen.any()
        ]
        return float(np.mean(scores))

    def log_likelihood(self, X: ArrayLike, y: ArrayLike) -> Array:
        """``(B,)``, the log density of each row's observed targets."""
        x = self._inputs(X)
        return self.predictor_(x).log_prob(self._targets(y, x)).numpy()

    def calibrate(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Size the regions of ``predict_region`` on rows that ``fit`` has not seen."""
        x = self._inputs(X)
        self.conformal_: Conformal | None = Conformal(self.predictor_(x), self._targets(y, x))
        return self

    def predict_region(self, X: ArrayLike, level: float = 0.9) -> Region:
        """Ellipsoids that hold a new row's targets with probability ``level``."""
        check_is_fitted(self)
        if self.conformal_ is None:
            raise NotFittedError("Call calibrate(X, y) first, on rows that fit has not seen.")
        return self.conformal_.region(self.predict_distribution(X), level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write weights, settings and calibration to one safetensors file."""
        check_is_fitted(self)
        settings = self.get_params(deep=False)
        del settings["model"], settings["device"]
        if not isinstance(self.random_state, Integral):
            settings["random_state"] = None
        description = {
            "settings": settings,
            "features": getattr(self, "feature_names_in_", None),
            "targets": self.target_names_,
            "flat": self._flat,
        }
        _storage.write(path, self.predictor_, self.conformal_, description)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model | None = None,
        device: str | torch.device = "cpu",
    ) -> Self:
        """Read what ``save`` wrote. No code in the file is run.

        Args:
            model: If you fitted your own, one of the same architecture. Its copy gets the weights.
        """
        predictor, conformal, description = _storage.read(path, model)
        self = cls(model, device=device, **description["settings"])
        self.hidden = tuple(self.hidden)
        self.predictor_, self.conformal_ = predictor.place(_checked_device(device)), conformal
        self.n_features_in_, self.n_outputs_ = predictor.architecture.m, predictor.architecture.n
        self.target_names_, self._flat = description["targets"], description["flat"]
        if description["features"] is not None:
            self.feature_names_in_ = np.array(description["features"], dtype=object)
        return self

    def _fit_mean(self, X: ArrayLike, y: ArrayLike) -> FittedMean:
        self._check_settings()
        self.__dict__.pop("predictor_", None)
        x, target = (table.to(self.device) for table in self._training_table(X, y))
        m, n = x.shape[1], target.shape[1]
        own = self.model is not None
        architecture = Architecture(m, n, self.covariance, tuple(self.hidden), own, self.frozen)
        units = Units(m, n).to(self.device)
        if not self.frozen:
            units.measure(x, target)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with _seeded(seed, x.device):
            mean = architecture.mean(self.model)
            if isinstance(mean, nn.Module):
                mean.to(self.device)
            dtype = working_dtype(mean)
            rows = split_rows(x, target, self.validation_fraction)
            x, target = units.inputs(x).to(dtype), limit_targets(units.targets(target)).to(dtype)
            _check_model(mean.network if isinstance(mean, MeanNetwork) else mean, x, n)
            task = Task(
                x,
                target,
                *rows,
                learning_rate=self.learning_rate,
                batch_size=self.batch_size,
                max_epochs=self.max_epochs,
                patience=self.patience,
                cache_limit=self.cache_limit,
                seed=seed,
                verbose=self.verbose,
            )
            history = {"mean": fit_mean(mean, task)} if isinstance(mean, MeanNetwork) else {}
        return FittedMean(architecture, units, mean, task, history)

    def _fit_covariance(self, fitted: FittedMean) -> Self:
        architecture = dataclasses.replace(fitted.architecture, covariance=self.covariance)
        device = fitted.task.x.device
        with _seeded(fitted.task.seed, device):
            mean = fitted.mean if self.frozen else copy.deepcopy(fitted.mean)
            layer = architecture.layer(mean).to(device)
            record = fit_covariance(layer, fitted.task, self.covariance, architecture.joint)
        self.history_ = fitted.history | {"covariance": record}
        for stage, record in self.history_.items():
            if record.diverged:
                warnings.warn(
                    f"Training the {stage} broke down in {record.diverged}. The best weights "
                    "before that were kept. Try a lower learning_rate.",
                    ConvergenceWarning,
                    stacklevel=3,
                )
        self.predictor_, self.conformal_ = Predictor(architecture, fitted.units, layer), None
        return self

    def _check_settings(self) -> None:
        _checked_device(self.device)
        if self.covariance not in KINDS:
            raise ValueError(f"covariance must be one of {KINDS}, got {self.covariance!r}.")
        if self.frozen and not callable(self.model):
            raise ValueError(f"frozen=True needs a trained model, got model={self.model!r}.")
        trainable = isinstance(self.model, nn.Module) and any(
            parameter.requires_grad for parameter in self.model.parameters()
        )
        if not (self.frozen or self.model is None or trainable):
            raise ValueError(
                "model must be a torch module with parameters to train, got "
                f"{type(self.model).__name__} with none. For a trained one, pass frozen=True."
            )
        if not isinstance(self.hidden, tuple | list):
            raise TypeError(f"hidden must be a tuple of widths, got {self.hidden!r}.")
        counts = [("hidden", width) for width in self.hidden]
        counts += [("max_epochs", self.max_epochs), ("patience", self.patience)]
        counts += [] if self.batch_size is None else [("batch_size", self.batch_size)]
        for name, value in counts:
            check_scalar(value, name, Integral, min_val=1)
        check_scalar(self.cache_limit, "cache_limit", Real, min_val=0)
        for name in ("learning_rate", "validation_fraction"):
            if not 0 < check_scalar(getattr(self, name), name, Real) < 1:
                raise ValueError(f"{name} must lie between 0 and 1, got {getattr(self, name)}.")

    def _training_table(self, X: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor]:
        """The rows that have a target. Records the names and sizes of the columns."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        x = _tensor(validate_data(self, X, dtype=np.float64, ensure_min_samples=_MIN_ROWS))
        values = check_targets(y)
        self.target_names_, self._flat = _column_names(y), values.ndim == 1
        self.n_outputs_ = 1 if self._flat else values.shape[1]
        if self.n_outputs_ > MAX_TARGETS:
            raise ValueError(f"y may have at most {MAX_TARGETS} targets, got {self.n_outputs_}.")
        target = self._targets(values, x)
        seen = ~target.isnan()
        names = self.target_names_ or range(self.n_outputs_)
        rare = [name for name, count in zip(names, seen.sum(0), strict=True) if count < _MIN_ROWS]
        if rare:
            raise ValueError(
                f"y must have at least {_MIN_ROWS} values that are not NaN for every target, "
                f"but {rare} have fewer."
            )
        return x[seen.any(1)], target[seen.any(1)]

    def _inputs(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        return self._features(X)

    def _features(self, X: ArrayLike) -> Tensor:
        return _tensor(validate_data(self, X, dtype=np.float64, reset=False))

    def _targets(self, y: ArrayLike, x: Tensor) -> Tensor:
        names = _column_names(y)
        if names and self.target_names_ and names != self.target_names_:
            raise ValueError(f"y must have the columns {self.target_names_}, got {names}.")
        values = check_targets(y)
        check_consistent_length(x, values)
        target = _tensor(values).reshape(len(values), -1)
        if target.shape[1] != self.n_outputs_:
            raise ValueError(f"y must have {self.n_outputs_} targets, got {target.shape[1]}.")
        return target


def check_targets(y: ArrayLike) -> Array:
    return check_array(
        y, dtype=np.float64, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y"
    )


def _device(name: str | torch.device | None) -> torch.device:
    return torch.device("cpu" if name is None else name)


def _checked_device(name: str | torch.device) -> torch.device:
    device = _device(name)
    if device.type == "mps":
        refuse_mps("The estimator", device)
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f'device is {device}, but torch finds {gpus} GPUs. Pass device="cpu".')
    return device


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(array, order="C"))


def _column_names(table: Any) -> list[str] | None:
    return [str(name) for name in table.columns] if hasattr(table, "columns") else None


def _check_model(model: Model, x: Tensor, n: int) -> None:
    rows = x[:_MIN_ROWS].clone()
    try:
        with torch.no_grad():
            output = model(rows)
    except RuntimeError as error:
        raise ValueError(
            f"model must take the {x.shape[1]} columns of X as a {x.dtype} tensor: {error}"
        ) from error
    if not isinstance(output, Tensor) or output.shape[:1] != (len(rows),) or output[0].numel() != n:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"model must return a tensor of shape {(len(rows), n)}, got {found}.")


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
