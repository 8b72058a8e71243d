"""What ``write_v1.py`` and the tests share: the user's side of each stored file.

Like everything in this folder, it uses the documented API alone.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import spatialvar_cuda as sv
from spatialvar_cuda.training import Batches, Learner, Plateau, train

V1 = Path(__file__).parent / "v1"

FEATURES, TARGETS = ["power", "flow", "valve"], ["inlet", "middle", "outlet", "wall"]
JOINTS = ["nose", "left_wrist", "right_wrist"]
TORSO = ["left_shoulder", "right_shoulder", "left_hip", "right_hip"]  # A run needs these for PCK.
BOX, KNOWN = (20, 15, 90, 150), {"left_wrist": (88, 40)}
LEARNER_EPOCHS = 6

POSE_RUN = (
    "reproduce pose --preset cpu --sets coco --methods spatial --channels 4 --heatmap-size 2 "
    "--batch-size 8 --warmup-epochs 0 --epochs 3 --lr 0.01 --device cpu"
)
_SMALL = "--epochs 2 --max-rows 80 --device cpu"
#: Experiment: the shared words, those of the finished part, and those of the whole run.
RUNS = {
    "multivariate": (
        f"reproduce multivariate --dimensions 3 --trials 2 --held-out {_SMALL}",
        "--methods mse spatial",
        "--methods mse spatial nll",
    ),
    "univariate": (
        f"reproduce univariate --sets constant {_SMALL}",
        "--methods nll",
        "--methods nll spatial",
    ),
    "heldout": (
        "reproduce heldout --sets input_noise --only-constant --epochs 1",
        "--seeds 0",
        "--seeds 0 1",
    ),
}


def network():
    """The user's model, from 3 inputs to 4 targets. Submodule ``"2"`` gives 6 numbers."""
    return nn.Sequential(
        nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.SiLU(), nn.Linear(6, 4)
    )


def formula(x):
    """A frozen model that is a plain function."""
    return torch.cat((x.sin(), x[:, :1] * x[:, 1:2]), dim=1)


def layers():
    """An untrained layer of each kind, by name."""
    small = {"hidden": (5,)}
    noise = torch.tensor([[0.04, 0.01, 0.0], [0.01, 0.09, -0.02], [0.0, -0.02, 0.16]])

    def layer(m=3, head=None, **options):
        head = head or sv.SpatialVarianceHead(m, 4, start=1.0, floor=1e-2, **small)
        return sv.SpatialVariance(network(), m, 4, head=head, **options)

    return {
        "default": sv.SpatialVariance(network(), 3, 4),
        "cholesky": layer(head=sv.CholeskyHead(3, 4, **small)),
        "diagonal": layer(head=sv.DiagonalHead(3, 4, **small)),
        "propagation": layer(head=sv.PropagationHead(0.01 * torch.eye(4)), input_covariance=noise),
        "input_variances": layer(input_covariance=noise.diagonal()),
        "at": layer(6, at="2"),
        "proxy": layer(proxy=nn.Sequential(nn.Linear(3, 4), nn.Tanh())),
        "first_order": layer(order=1, validate_args=False),
        "options": layer(strategy="jets", backend="torch", differentiable=True, memory_limit=2**24),
    }


def learner(layer, inputs):
    """A learner that uses every part of its state."""
    x, y = (torch.from_numpy(inputs[name]).float() for name in ("x_train", "y_train"))
    return Learner(
        layer,
        lambda x, y: -layer(x).log_prob(y).mean(),
        lr=1e-2,
        weight_decay=0.1,
        plateau=Plateau(),
        validate=lambda: -layer(x).log_prob(y).mean(),
        patience=10,
        average=4,
    ), Batches(x, y, batch_size=50)


def learner_layer():
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4))
    return sv.SpatialVariance(model, 3, 4, head=sv.SpatialVarianceHead(3, 4, hidden=(5,)))


def resume_learner(state, inputs):
    resumed, batches = learner(learner_layer(), inputs)
    resumed.load_state_dict(state)
    train([resumed], batches, epochs=LEARNER_EPOCHS)
    record = {"losses": resumed.record.losses, "scores": resumed.record.scores}
    return describe_layer(resumed.module, inputs) | record


def describe(dist, y):
    """What a user reads from a Gaussian."""
    return {
        "mean": dist.mean,
        "covariance": dist.covariance_float64,
        "log_prob": dist.log_prob(torch.as_tensor(y).to(dist.mean)),
    }


def describe_layer(layer, inputs):
    """Its prediction, and the gradient that further training would give the first weights."""
    result = describe(layer(torch.from_numpy(inputs["x"]).float()), inputs["y"])
    (gradient,) = torch.autograd.grad(result["log_prob"].sum(), next(layer.parameters()))
    return result | {"gradient": gradient}


def describe_region(region, y):
    low, high = region.bounds()
    return {
        "radius": region.radius,
        "log_volume": region.log_volume(),
        "low": low,
        "high": high,
        "contains": region.contains(torch.as_tensor(y)),
    }


def describe_estimator(fitted, inputs, name):
    x, y = inputs["x"], inputs["y"]
    if name == "columns":
        x, y = pd.DataFrame(x, columns=FEATURES), pd.DataFrame(y, columns=TARGETS)
    if name == "one_target":
        y = y[:, 0]
    result = describe(fitted.predict_distribution(x), np.array(y).reshape(len(y), -1))
    result |= {"predict": fitted.predict(x), "log_likelihood": fitted.log_likelihood(x, y)}
    result["filled"] = fitted.predict_distribution(x, observed=y).mean
    if name == "default":
        result |= describe_region(fitted.predict_region(x, level=0.8), y)
    return result


def describe_pose(model):
    dist, fixed = model.predict(picture(0), BOX), model.predict(picture(0), BOX, known=KNOWN)
    y = np.resize([60.0, 80.0, 70.0], len(dist.mean))
    return describe(dist, y) | {"fixed": fixed.mean}


def joints(number, count=3):
    """``(count, 2)`` whole pixels inside ``BOX``."""
    steps = (number + 1) * np.arange(3, 3 + count)[:, None] ** 2 * [7, 13]
    return np.array(BOX[:2]) + (steps + np.arange(count)[:, None] * [31, 47]) % BOX[2:]


def picture(number):
    """A spot of its own colour on three joints. Integer arithmetic, so the same everywhere."""
    ys, xs = np.mgrid[:180, :130]
    spots = [255 - ((xs - x) ** 2 + (ys - y) ** 2) // 8 for x, y in joints(number)]
    return Image.fromarray(np.stack(spots, axis=-1).clip(0).astype(np.uint8))


def write_pose_set(root):
    """Twenty people in COCO's layout, with lossless images."""
    folder, people = root / "pose" / "coco", range(20)
    for name in ("annotations", "val2017"):
        (folder / name).mkdir(parents=True)
    for number in people:
        picture(number).save(folder / "val2017" / f"{number}.png")
    keypoints = [np.c_[joints(number, 4), [2] * 4].ravel().tolist() for number in people]
    content = {
        "categories": [{"id": 1, "keypoints": TORSO, "skeleton": [[1, 2], [1, 3]]}],
        "images": [{"id": number, "file_name": f"{number}.png"} for number in people],
        "annotations": [
            {"image_id": number, "category_id": 1, "keypoints": keypoints[number]}
            for number in people
        ],
    }
    (folder / "annotations" / "person_keypoints_val2017.json").write_text(json.dumps(content))
    return root


@contextmanager
def optimiser_steps(interrupt_after=None):
    """Yields a list that gains an entry for each step of any optimiser."""
    steps = []

    def count(*_):
        if len(steps) == interrupt_after:
            raise KeyboardInterrupt
        steps.append(None)

    with register_optimizer_step_pre_hook(count):
        yield steps


def trials(out):
    """The records of the one run in ``out``, by their path under ``trials/``."""
    (folder,) = out.iterdir()
    return {
        f"{path.parent.name}/{path.name}": json.loads(path.read_text())
        for path in sorted(folder.glob("trials/*/*.json"))
    }
