"""``curvature`` beside its peers, with the model in training mode and its weights changing."""

import functools

import peers
import pytest
import torch
import workloads
from harness import Contender, Target, nudger

import spatialvar_cuda as sv
from spatialvar_cuda.taylor import api as _api
from spatialvar_cuda.taylor.run import planner as _planner

MODELS = {
    "cnn": workloads.CNN,
    "transformer": workloads.TRANSFORMER,
    "layer_norm": workloads.LAYER_NORM,
    "head": workloads.HEAD,
}
PAPER = [f"paper{position}" for position in range(len(workloads.PAPER_SHAPES))]
RANDOM = [f"random{position}" for position in range(workloads.RANDOM_COUNT)]
REHEARSED = ("paper0", "random0", "cnn", "transformer", "layer_norm")
COMPILED = ("paper0",)  # Without --compile, since each takes about a minute.
HOPELESS = 10  # A plan estimated at more times the best is not run.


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


@pytest.fixture
def compiled(case, request, with_compile, quick):
    """The peer that uses ``torch.compile``, in the nesting that has fewer lanes, if it is right."""
    _, model, x = case
    by_default = request.node.callspec.params["case"] in COMPILED and x.is_cpu and not quick
    if not (with_compile or by_default):
        return {}
    normed = any(isinstance(module, torch.nn.LayerNorm) for module in model.modules())
    m, n = x[0].numel(), workloads.linear_layers(model)[-1].out_features
    return peers.torch_compile(model, x, "fwd-rev" if normed or m > n else "fwd-fwd")


def run(race, group, case, rivals, targets, flops=None):
    name, model, x = case
    ours = functools.partial(sv.curvature, model, x)
    race(group, name, ours, rivals, targets=targets, flops=flops, between=nudger(model))


@pytest.mark.parametrize("case", PAPER, indirect=True)
def test_paper_network(case, race, compiled):
    _, model, x = case
    rivals = peers.torch_func(model, x) | peers.paper(model, x) | peers.jitted_jax(model, x)
    targets = [Target(2), Target(3, mean=True), Target(20, peers.PAPER, mean=True)]
    flops = workloads.least_flops(model, x)
    run(race, "curvature, the paper's network", case, rivals | compiled, targets, flops)


@pytest.mark.parametrize("case", RANDOM, indirect=True)
def test_random_network(case, race, compiled):
    _, model, x = case
    rivals = peers.torch_func(model, x) | peers.jitted_jax(model, x) | compiled
    targets = [Target(2, peers.TORCH_FUNC), Target(2, mean=True)]
    run(race, "curvature, random networks", case, rivals, targets, workloads.least_flops(model, x))


@pytest.mark.parametrize("case", MODELS, indirect=True)
def test_other_model(case, race, compiled):
    _, model, x = case
    if x[0].numel() > 256:  # Forward over forward would hold m * m lanes of every layer.
        rivals = peers.torch_func(model, x, ("rev-rev", "fwd-rev"), chunk_size=1)
    else:
        rivals = peers.torch_func(model, x) | peers.torch_func(model, x, ("fwd-rev",), 8)
    rivals |= peers.jitted_jax(model, x, ("fwd-rev",)) | compiled  # All four have m > n.
    run(race, "curvature, other models", case, rivals, [Target(2), Target(5, peers.TORCH_FUNC)])


@pytest.mark.parametrize("case", [*PAPER, *RANDOM, *MODELS], indirect=True)
def test_planner(case, race, monkeypatch):
    """The planner's choice beside every other plan that it weighed, each forced in turn."""
    name, model, x = case
    call = functools.partial(sv.curvature, model, x)
    others = {}

    def planning(planner):
        return Contender(call, refresh=lambda: monkeypatch.setattr(_api, "plan", planner))

    def list_others(program, options, job):
        best, limit = _planner.plan(program, options, job), options.limit_on(job.device)
        for plan in _planner.candidates(program, options, job):
            hopeful = plan.seconds <= HOPELESS * best.seconds and plan.bytes <= limit
            if hopeful and plan.seconds != best.seconds:
                span = ", span" * (plan.section is not program.section)
                others[f"{plan.strategy}, {plan.form}{span}"] = planning(lambda *_, one=plan: one)
        return best

    monkeypatch.setattr(_api, "plan", list_others)
    call()
    group, targets = "the planner, beside the plans it passed over", [Target(1 / 1.15)]
    race(group, name, planning(_planner.plan), others, targets=targets, between=nudger(model))
