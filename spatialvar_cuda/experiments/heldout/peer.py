"""The peer of the held-out study: NGBoost's multivariate normal, stopped early."""

import contextlib
import io
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..common.results import write_with
from .splits import Split

# Its own trees, with a validation split to pick the round. Four times its default rate lets it
# converge within its default 500 rounds, and shortens its fit.
SETTINGS = {
    "learning_rate": 0.04,
    "n_estimators": 500,
    "early_stopping_rounds": 15,
    "validation_fraction": 0.15,
}


def cached_prediction(path: Path, split: Split, seed: int) -> dict[str, Any]:
    """``mean``, ``covariance``, ``rounds`` and CPU ``seconds``, or else the ``crash``."""
    if not path.exists():
        write_with(np.savez, path, **_fit_and_predict(split, seed))
    with np.load(path) as arrays:
        return dict(arrays)


def _fit_and_predict(split: Split, seed: int) -> dict[str, Any]:
    from ngboost import NGBRegressor
    from ngboost.distns import MultivariateNormal

    family = MultivariateNormal(split.y.shape[1])
    model = NGBRegressor(Dist=family, verbose=False, random_state=seed, **SETTINGS)
    try:
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(split.x, split.y)
        seconds = time.process_time() - start
        rounds = model.best_val_loss_itr + 1
        dist = model.pred_dist(split.x_test, max_iter=rounds)
        return {"mean": dist.loc, "covariance": dist.cov, "rounds": rounds, "seconds": seconds}
    except ValueError as error:  # NumPy's LinAlgError is one
        return {"crash": f"{type(error).__name__}: {error}"}
