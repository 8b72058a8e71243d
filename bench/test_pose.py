"""The hourglass at the paper's size: both exact terms for one sample, and a training step."""

import copy

import pytest
import torch
from harness import Target
from torch.func import jacrev, jvp, vmap

import spatialvar_cuda as sv
from spatialvar_cuda.pose import HourglassConfig, PoseModel, heatmap_loss, soft_argmax

# Directions that torch.func takes at once. All 64 would need about 16 GB.
CHUNK = 4


@pytest.fixture
def model(device, quick):
    """Random weights, with running statistics that fit them."""
    model = PoseModel(HourglassConfig(14, 8, 2, 8, 8) if quick else HourglassConfig()).to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.hourglass(random_crops(model, 4))
    return model


def random_crops(model, count):
    size = model.config.crop_size
    return torch.randn(count, 3, size, size, device=next(model.parameters()).device)


def describe(model, count):
    config = model.config
    return f"B={count} m={config.channels} n={2 * config.joints} heatmap={config.heatmap_size}"


def chunked_torch_func(hourglass):
    """Forward over reverse, through the last decoder alone. All before it runs once."""
    hourglass = copy.deepcopy(hourglass).eval().requires_grad_(False)
    stack, seen = hourglass.stacks[-1], []
    for module in (*stack.skips, stack.bottleneck):
        module.register_forward_hook(lambda _, __, output: seen.append(output))

    def terms(crop):
        seen.clear()
        hourglass(crop)
        *skipped, narrowest = seen

        def decoder(point):
            return soft_argmax(stack.decode(point.view_as(narrowest), skipped)[0]).flatten()

        point = narrowest.flatten()
        basis = torch.eye(len(point), device=point.device)
        along = vmap(lambda one: jvp(jacrev(decoder), (point,), (one,)), chunk_size=CHUNK)
        jacobians, hessians = along(basis)
        rows = hessians.transpose(0, 1).flatten(1)
        return (jacobians[0] @ jacobians[0].T)[None], (rows @ rows.T)[None]

    return terms


def test_terms(race, model):
    hourglass, crop = model.hourglass.eval(), random_crops(model, 1)
    peer = chunked_torch_func(hourglass)
    row = race(
        "pose terms",
        describe(model, 1),
        lambda: sv.curvature(hourglass, crop, at=hourglass.point),
        {"torch.func in chunks": lambda: peer(crop)},
        targets=[Target(20)],
    )
    peak = row["ours"]["peak_bytes"]
    race.figure("pose memory", describe(model, 1), peak and peak / 1e9, "GB", at_most=2)


def test_terms_of_a_batch_on_a_gpu(race, model, device):
    if device.type != "cuda":
        pytest.skip("the target for a whole batch is for a GPU")
    hourglass, crops = model.hourglass.eval(), random_crops(model, 32)
    case = describe(model, 32)
    row = race("pose batch", case, lambda: sv.curvature(hourglass, crops, at=hourglass.point), {})
    race.figure("pose batch time", case, 1e3 * row["ours"]["median"], "ms", at_most=150)


def test_training_step(race, model):
    crops = random_crops(model, 2)
    joints = (model.config.heatmap_size - 1) * torch.rand(2, 14, 2, device=crops.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        dist = model(crops)
        loss = (heatmap_loss(dist.extras[0], joints) - 2 * dist.log_prob(joints.flatten(1))).mean()
        loss.backward()
        optimizer.step()

    race("pose training step", describe(model, 2), step, {})
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
