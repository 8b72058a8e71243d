"""Soft-argmax, heatmaps, the hourglass and its curvature terms."""

import math

import pytest
import torch
from torch.func import jacrev

import spatialvar_cuda as sv
from spatialvar_cuda.pose import (
    HourglassConfig,
    PoseModel,
    Skeleton,
    StackedHourglass,
    heatmap_loss,
    heatmap_targets,
    soft_argmax,
)

PAIR = Skeleton(("left_hand", "right_hand"), ((0, 1),))
SMALL = HourglassConfig(joints=2, channels=6, stacks=2, heatmap_size=8, stem_channels=2)


def test_soft_argmax_gives_x_then_y():
    heatmaps = torch.full((2, 3, 5), -100.0)
    heatmaps[0, 1, 4] = 0
    heatmaps[1, 0, 0], heatmaps[1, 2, 2] = 0, math.log(3)
    torch.testing.assert_close(soft_argmax(heatmaps), torch.tensor([[4, 1], [1.5, 1.5]]))


def test_soft_argmax_keeps_float32_under_autocast(device):
    heatmaps = torch.randn(3, 64, 64, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        got = soft_argmax(heatmaps)
    assert torch.equal(got, soft_argmax(heatmaps.float()))


def test_targets_peak_at_the_exact_joint():
    joints = torch.tensor([[10.0, 50.0], [20.5, 7.5], [math.nan, math.nan]])
    targets = heatmap_targets(joints, 64)
    assert targets[0, 50, 10] == 30
    assert float(targets[0, 50, 11]) == pytest.approx(30 * math.exp(-0.5 / 1.75**2))
    torch.testing.assert_close(soft_argmax(targets[:2]), joints[:2], atol=1e-3, rtol=0)
    assert not targets[2].any()


def test_heatmap_loss_sums_the_stacks():
    joints = 8 * torch.rand(3, 2, 2)
    heatmaps = heatmap_targets(joints, 8)[:, None] + torch.tensor([1.0, 2.0]).view(2, 1, 1, 1)
    torch.testing.assert_close(heatmap_loss(heatmaps, joints), torch.full((3,), 5.0))


def test_an_unlabelled_joint_changes_nothing_wherever_it_lies():
    model = PoseModel(SMALL, skeleton=PAIR)
    crops, joints = torch.randn(3, 3, 32, 32), 7 * torch.rand(3, 2, 2)
    mask = torch.tensor([[True, False], [True, True], [False, False]])
    dist, outcomes = model(crops), []
    for junk, flags in ((math.nan, None), (math.nan, mask), (-1.0, mask), (1e9, mask)):
        target = joints.where(mask[..., None], junk)
        loss = heatmap_loss(dist.extras[0], target, mask=flags)
        loss = (loss - dist.log_prob(target.flatten(1), flags)).mean()
        outcomes.append([loss, *torch.autograd.grad(loss, model.parameters(), retain_graph=True)])
    assert all(value.isfinite().all() for value in outcomes[0])
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], rtol=0, atol=0)


def test_the_default_size_is_the_papers():
    with torch.device("meta"):
        model = StackedHourglass()
        features = model.stem(torch.empty(2, 3, 256, 256))
        heatmaps, _, scales = model.stacks[-1](features)
    assert heatmaps.shape == (2, 14, 64, 64)
    assert [scale.shape[1:] for scale in scales] == [(64, s, s) for s in (64, 32, 16, 8, 4, 2)]


def expanded(hourglass, crop):
    """The coordinates as a function of the narrowest vector, and that vector's own value."""
    module, seen = hourglass.get_submodule(hourglass.point), []

    def function(point):
        with module.register_forward_hook(lambda *call: point.view_as(call[2])):
            return hourglass(crop[None])[0][0]

    with module.register_forward_hook(lambda *call: seen.append(call[2].detach())):
        hourglass(crop[None])
    return function, seen[0].flatten()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
def test_terms_match_the_oracle_with_skip_connections_held_fixed(dtype, tolerance, device):
    model = PoseModel(SMALL, skeleton=PAIR).to(device, dtype)
    crops = torch.randn(2, 3, 32, 32).to(device, dtype)
    with torch.no_grad():
        model.hourglass.stacks[-1].heatmaps.weight *= 5  # Peaked, as after training.
        for _ in range(3):
            model.hourglass(crops)
    terms = sv.curvature(model.hourglass, crops, at=model.hourglass.point)
    with torch.backends.cudnn.flags(enabled=False):  # No TF32 in the prediction.
        dist = model.eval()(crops)
    hourglass = model.double().hourglass
    for row, crop in enumerate(crops.double()):
        function, point = expanded(hourglass, crop)
        assert point.shape == (SMALL.channels,)
        torch.testing.assert_close(dist.mean[row].double(), function(point), rtol=tolerance, atol=0)
        jacobian, hessian = jacrev(function)(point), jacrev(jacrev(function))(point)
        oracle = jacobian @ jacobian.T, torch.einsum("ipq,jqp->ij", hessian, hessian)
        for got, want in zip(terms, oracle, strict=True):
            norm = want.diagonal().sqrt()
            assert (norm > 0).all()
            assert ((got[row] - want).abs() <= tolerance * norm[:, None] * norm).all()
        k1, k2, factor = model.layer.head(point[None], *(extra[row, None] for extra in dist.extras))
        want = k1 * oracle[0] + k2 * oracle[1] + factor[0] @ factor[0].T
        assert (dist.covariance_float64[row] - want).norm() <= tolerance * want.norm()


def test_the_covariance_network_reads_every_scale_and_trains_none():
    model = PoseModel(SMALL, "precision", PAIR)
    dist = model(torch.randn(2, 3, 32, 32))
    dist.covariance_float64.sum().backward()
    assert all(parameter.grad is None for parameter in model.hourglass.parameters())
    inputs = [torch.randn(2, SMALL.channels), *dist.extras]
    before = model.layer.head(*inputs)[2]
    for index in (0, 2, 3, 4):
        changed = [value + 10 * (i == index) for i, value in enumerate(inputs)]
        assert not torch.equal(model.layer.head(*changed)[2], before)


def test_precision_is_a_times_its_transpose():
    model = PoseModel(SMALL, "precision", PAIR)
    head, matrix = model.layer.head, torch.randn(4, 4) + 2 * torch.eye(4)
    head.start_at_identity()
    head.last.bias.data[:16] = matrix.flatten()
    covariance = model(torch.randn(2, 3, 32, 32)).covariance_float64
    torch.testing.assert_close(covariance[0].inverse().float(), matrix @ matrix.T)


@pytest.mark.parametrize("covariance", ["identity", "diagonal", "precision"])
def test_a_head_can_start_at_the_identity(covariance):
    model = PoseModel(SMALL, covariance, PAIR)
    model.layer.head.start_at_identity()
    got = model(torch.randn(2, 3, 32, 32)).covariance_matrix
    torch.testing.assert_close(got, torch.eye(4).expand(2, 4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HourglassConfig(heatmap_size=48), "power of two"),
        (lambda: HourglassConfig(stacks=0), "stacks"),
        (lambda: StackedHourglass(SMALL)(torch.zeros(1, 3, 64, 64)), r"\(B, 3, 32, 32\)"),
        (lambda: PoseModel(SMALL), "2 joints, but skeleton has 14"),
        (lambda: PoseModel(SMALL, "full", PAIR), "covariance must be one of"),
        (lambda: heatmap_loss(torch.zeros(1, 2, 8, 8), torch.zeros(1, 2, 2)), "stacks"),
        (lambda: Skeleton(("left_hand", "head"), ()), "left_hand"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
def test_a_step_on_a_gpu_is_the_cpus_and_never_waits(never_waiting):
    def step(crops, joints):
        model.zero_grad()
        dist = model(crops)
        loss = heatmap_loss(dist.extras[0], joints).mean() - dist.log_prob(joints.flatten(1)).mean()
        loss.backward()
        return [dist.covariance_float64, *(weight.grad.clone() for weight in model.parameters())]

    model = PoseModel(SMALL, skeleton=PAIR).double().eval()
    model.layer.head.start_at_identity()
    batch = torch.randn(3, 3, 32, 32).double(), 7 * torch.rand(3, 2, 2).double()
    want = step(*batch)
    model, batch = model.cuda(), [tensor.cuda() for tensor in batch]
    step(*batch)
    with never_waiting():
        got = step(*batch)
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-7, check_device=False)


@pytest.mark.gpu
def test_the_float32_terms_on_a_gpu_are_the_cpus():
    model, crops = PoseModel(SMALL, skeleton=PAIR), torch.randn(3, 3, 32, 32)
    want = model.double().layer.precompute(crops.double())
    got = model.float().cuda().layer.precompute(crops.cuda())
    for name in ("jacobian_gram", "hessian_gram"):
        error = getattr(got, name).cpu() - getattr(want, name)
        assert error.norm() <= 1e-3 * getattr(want, name).norm()
