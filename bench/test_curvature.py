"""``curvature`` beside its peers, with the model in training mode and its weights changing."""

import functools

import peers
import pytest
import workloads
from harness import Target, nudger

import spatialvar_cuda as sv

MODELS = {
    "cnn": workloads.CNN,
    "transformer": workloads.TRANSFORMER,
    "layer_norm": workloads.LAYER_NORM,
    "head": workloads.HEAD,
}
PAPER = [f"paper{position}" for position in range(len(workloads.PAPER_SHAPES))]
RANDOM = [f"random{position}" for position in range(workloads.RANDOM_COUNT)]
REHEARSED = ("paper0", "random0", "cnn", "transformer", "layer_norm")


@pytest.fixture
def case(request, device, quick):
    """The name, model and input of the workload that the parameter names."""
    key = request.param
    if quick and key not in REHEARSED:
        pytest.skip("not part of the rehearsal")
    if key in PAPER:
        workload = workloads.PAPER_SHAPES[PAPER.index(key)]
    elif key in RANDOM:
        workload = workloads.random_network(request.config.option.seed, RANDOM.index(key))
    else:
        workload = MODELS[key]
    model, x = workload.on(device)
    return workload.name, model, x[:2] if quick else x


def run(race, group, case, rivals, targets, flops=None):
    name, model, x = case
    ours = functools.partial(sv.curvature, model, x)
    race(group, name, ours, rivals, targets=targets, flops=flops, between=nudger(model))


@pytest.mark.parametrize("case", PAPER, indirect=True)
def test_paper_network(case, race, with_compile):
    _, model, x = case
    rivals = peers.torch_func(model, x, with_compile)
    rivals |= peers.paper(model, x) | peers.jitted_jax(model, x)
    targets = [Target(2), Target(3, mean=True), Target(20, peers.PAPER, mean=True)]
    flops = workloads.least_flops(model, x)
    run(race, "curvature, the paper's network", case, rivals, targets, flops)


@pytest.mark.parametrize("case", RANDOM, indirect=True)
def test_random_network(case, race, with_compile):
    _, model, x = case
    rivals = peers.torch_func(model, x, with_compile) | peers.jitted_jax(model, x)
    targets = [Target(2, peers.TORCH_FUNC), Target(2, mean=True)]
    run(race, "curvature, random networks", case, rivals, targets, workloads.least_flops(model, x))


@pytest.mark.parametrize("case", MODELS, indirect=True)
def test_other_model(case, race, with_compile):
    _, model, x = case
    if x[0].numel() > 256:  # Forward over forward would hold m * m lanes of every layer.
        rivals = peers.torch_func(model, x, with_compile, ("rev-rev", "fwd-rev"), chunk_size=1)
    else:
        rivals = peers.torch_func(model, x, with_compile)
    run(race, "curvature, other models", case, rivals, [Target(5, peers.TORCH_FUNC)])


@pytest.mark.parametrize("case", [*PAPER, *RANDOM, *MODELS], indirect=True)
def test_planner(case, race):
    _, model, x = case
    strategies = ["sweep", "autodiff"] + ["jets"] * (x[0].numel() <= 256)
    rivals = {name: functools.partial(sv.curvature, model, x, strategy=name) for name in strategies}
    run(race, "the planner, beside each strategy", case, rivals, [Target(1 / 1.15)])
