"""Wrote ``v1/``: the files and programs of release 0.1.0 (commit ad2321e), and their results.

    PYTHONPATH=CHECKOUT python tests/released/write_v1.py FOLDER

``CHECKOUT`` is a built checkout of that commit. Users hold such files, so never renew ``v1/``
to make a test pass. A later format gets a folder of its own.
"""

import json
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import v1_cases as cases

import spatialvar_cuda as sv
from spatialvar_cuda.calibration import Conformal
from spatialvar_cuda.estimator import SpatialVarianceRegressor
from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.pose import LSP_SKELETON, HourglassConfig, PoseModel, Skeleton
from spatialvar_cuda.training import train

CHECKOUT = Path(sv.__file__).parents[1]


def make_inputs():
    """Columns in units of their own, noise that enters through the inputs, and gaps in ``y``."""
    rng = np.random.default_rng(0)
    inputs = {}
    for part, rows in (("_train", 200), ("_unseen", 30), ("", 8)):
        x = rng.normal([0.5, -1.0, 0.0], [0.5, 1.0, 2.0], (rows, 3))
        y = cases.formula(torch.from_numpy(x + rng.normal(0, 0.2, x.shape))).numpy()
        y += rng.normal(0, 0.1, y.shape)
        y[1::5, 2] = np.nan
        inputs |= {f"x{part}": x, f"y{part}": y}
    return inputs


@torch.no_grad()
def disturb(module, size=0.1):
    """Move every weight from its start, so that one that is not loaded shows."""
    for parameter in module.parameters():
        parameter += size * torch.randn_like(parameter)
    return module


def write_estimators(out, inputs):
    x, y = inputs["x_train"], inputs["y_train"]

    def fit(model=None, x=x, y=y, **settings):
        settings = {"hidden": (6, 5), "max_epochs": 100, "learning_rate": 3e-2} | settings
        return SpatialVarianceRegressor(model, **settings).fit(x, y)

    frames = pd.DataFrame(x, columns=cases.FEATURES), pd.DataFrame(y, columns=cases.TARGETS)
    estimators = {
        "default": fit().calibrate(inputs["x_unseen"], inputs["y_unseen"]),
        "own_model": fit(cases.network()),
        "frozen": fit(cases.network(), frozen=True),
        "function": fit(cases.formula, frozen=True, covariance="constant"),
        "columns": fit(None, *frames, covariance="constant"),
        "one_target": fit(y=y[:, 0], covariance="constant"),
        **{kind: fit(covariance=kind) for kind in ("cholesky", "diagonal", "wasserstein")},
    }
    for name, fitted in estimators.items():
        result = cases.describe_estimator(fitted, inputs, name)
        fitted.save(out / f"estimators/{name}.safetensors")
        yield f"estimators/{name}.safetensors", result
        if name in ("default", "frozen", "wasserstein"):
            (out / f"estimators/{name}.pkl").write_bytes(pickle.dumps(fitted))
            yield f"estimators/{name}.pkl", result


def write_layers(out, inputs):
    x, y, x_train, y_train = (
        torch.from_numpy(inputs[name]).float() for name in ("x", "y", "x_train", "y_train")
    )
    layers = cases.layers()
    for name, layer in layers.items():
        layer.model(x_train)  # moves the running statistics
        disturb(layer.model, 0.5)
        if name != "propagation":
            layer.initialize(x_train, y_train)
        disturb(layer.head)
        result = cases.describe_layer(layer.eval(), inputs)
        torch.save(layer, out / f"layers/{name}.pt")
        yield f"layers/{name}.pt", result
    for name in ("default", "diagonal", "propagation", "proxy"):
        torch.save(layers[name].state_dict(), out / f"state_dicts/{name}.pt")
        yield f"state_dicts/{name}.pt", cases.describe_layer(layers[name], inputs)

    layer = layers["default"]
    with torch.no_grad():
        dist = layer(x)
    gaps = torch.where(torch.tensor([True, False, False, False]), y, torch.nan)
    gaussians = {
        "terms": dist,
        "matrix": sv.Gaussian(dist.mean, dist.covariance_matrix),
        "conditioned": dist.condition(gaps),
        "affine": dist.affine(shift=0.5, scale=2.0),
    }
    for name, gaussian in gaussians.items():
        result = cases.describe(gaussian, y)
        torch.save(gaussian, out / f"gaussians/{name}.pt")
        yield f"gaussians/{name}.pt", result

    expansion = layer.precompute(x)
    torch.save(expansion, out / "expansion.pt")
    fields = ("point", "jacobian_gram", "hessian_gram")
    result = cases.describe(layer(expansion[2:]), y[2:])
    yield "expansion.pt", result | {field: getattr(expansion, field) for field in fields}

    with torch.no_grad():
        conformal = Conformal(layer(x_train), y_train)
    torch.save(conformal, out / "conformal.pt")
    yield "conformal.pt", cases.describe_region(conformal.region(dist, level=0.8), y)

    model = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    layer = sv.SpatialVariance(model, 3, 4, head=sv.SpatialVarianceHead(3, 4, hidden=()))
    disturb(layer.initialize(x_train, y_train)).eval()
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(layer, (x[:5].clone(),), dynamic_shapes=batch)
    for node in program.graph.nodes:  # Where each op came from, with this machine's paths.
        for key in ("stack_trace", "nn_module_stack", "torch_fn", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, out / "exported.pt2")
    yield "exported.pt2", cases.describe(layer(x), y)


def write_learner(out, inputs):
    learner, batches = cases.learner(cases.learner_layer(), inputs)

    def checkpoint(epoch):
        if epoch == 3:
            torch.save(learner.state_dict(), out / "learner.pt")

    train([learner], batches, epochs=cases.LEARNER_EPOCHS, on_epoch=checkpoint)
    yield "learner.pt", cases.resume_learner(torch.load(out / "learner.pt"), inputs)


@torch.no_grad()
def balance_terms(model):
    """Raise ``k1`` and ``k2`` until both terms count. Their roots are the head's last outputs."""
    roots = model.layer.head.last.bias[-2:]
    while True:
        shares = model.predict(cases.picture(0), cases.BOX).shares()
        small = torch.stack((shares.jacobian, shares.hessian)) < 0.05
        if not small.any():
            return
        roots[small] *= 2


def write_pose_models(out, inputs):
    three = Skeleton(tuple(cases.JOINTS), ((0, 1), (0, 2)))
    for kind in ("spatial", "precision", "diagonal", "identity"):
        # A head for 14 joints takes 200 kB, so only the kind with no head has them.
        skeleton = LSP_SKELETON if kind == "identity" else three
        config = HourglassConfig(len(skeleton.names), 4, 1, heatmap_size=2, stem_channels=2)
        model = PoseModel(config, kind, skeleton, margin=1.5)
        model.layer.head.start_at_identity()
        disturb(model.layer.head, 0.03)
        disturb(model.hourglass, 0.2)(torch.rand(8, 3, 8, 8))
        if kind == "spatial":
            balance_terms(model.eval())
        result = cases.describe_pose(model.eval())
        model.save(out / f"pose/{kind}.pt")
        yield f"pose/{kind}.pt", result
        if kind == "spatial":
            torch.save(model, out / "pose/pickled.pt")
            yield "pose/pickled.pt", result


def write_runs(out, scratch):
    """Store each run unfinished, and return what finishing a copy of it took and added."""

    def finish(name, words):
        copy = shutil.copytree(out / "runs" / name, scratch / name)
        with cases.optimiser_steps() as steps:
            assert main([*words, "--out", str(copy)]) == 0
        before = cases.trials(out / "runs" / name)
        new = {key: record for key, record in cases.trials(copy).items() if key not in before}
        return {"steps": len(steps), "trials": new}

    finished = {}
    for name, (shared, part, whole) in cases.RUNS.items():
        assert main([*f"{shared} {part}".split(), "--out", str(out / "runs" / name)]) == 0
        finished[name] = finish(name, f"{shared} {whole}".split())
    words = [*cases.POSE_RUN.split(), "--data", str(cases.write_pose_set(scratch / "data"))]
    with cases.optimiser_steps(interrupt_after=3):  # in the middle of the second epoch
        assert main([*words, "--out", str(out / "runs" / "pose")]) == 130
    finished["pose"] = finish("pose", words)
    for pattern in ("*.png", "report.md", "scores.csv", "results.json"):
        for path in out.glob(f"runs/*/*/{pattern}"):
            path.unlink()  # An interrupted run has no report yet.
    return finished


def write_programs(folder):
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
            ending = "txt" if blocks[0].startswith(">>>") else "py"
            path = folder / f"page_{page.stem.lower()}.{ending}"
            path.write_text("\n".join(blocks), encoding="utf-8")
    for example in CHECKOUT.glob("examples/*.py"):
        shutil.copyfile(example, folder / f"example_{example.name}")
    (folder / "ruff.toml").write_text('# Verbatim copies.\nexclude = ["*.py"]\n')


def write(out):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
    if not commit.startswith("ad2321e"):
        sys.exit(f"spatialvar_cuda must be that of commit ad2321e, got {commit[:7]}.")
    for name in ("estimators", "layers", "state_dicts", "gaussians", "pose", "programs"):
        (out / name).mkdir(parents=True)
    torch.set_num_threads(1)
    inputs, expected = make_inputs(), {}
    for writer in (write_estimators, write_layers, write_learner, write_pose_models):
        torch.manual_seed(0)
        for file, result in writer(out, inputs):
            for name, value in result.items():
                value = value.detach() if isinstance(value, torch.Tensor) else value
                expected[f"{file}:{name}"] = np.asarray(value)
    np.savez_compressed(out / "inputs.npz", **inputs)
    np.savez_compressed(out / "expected.npz", **expected)
    with tempfile.TemporaryDirectory() as scratch:
        finished = write_runs(out, Path(scratch))
    (out / "finished_runs.json").write_text(json.dumps(finished) + "\n")
    write_programs(out / "programs")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
