"""How many launches a warm ``curvature`` call makes on the paper's networks."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import spatialvar_cuda as sv
from spatialvar_cuda.experiments.paper.networks import ResidualNetwork
from spatialvar_cuda.kernels import _card, _ops
from spatialvar_cuda.pose import HourglassConfig, StackedHourglass

pytestmark = pytest.mark.emulated

NARROW = [(3, 9, 32), (3, 9, 256), (10, 10, 32), (4, 14, 32)]  # m, n and B. The width is n² + 2.
WIDE = [(20, 20, 32), (7, 21, 32), (32, 32, 32)]


class LaunchingOps(TorchDispatchMode):
    """Lists torch's ops, except those that only allocate or take a view."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or "empty" in op.__name__):
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.fixture
def count_launches(cuda_gpu, monkeypatch):
    """Counts a warm call's launches, and holds ``explain`` to the same number."""
    cuda_gpu.executes, cuda_gpu.card = False, _card.H100
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # or the values would be validated
    monkeypatch.setattr(_ops, "recording", lambda: False)  # or counting would change the plan

    def count(model, x):
        sv.curvature(model, x)
        cuda_gpu.launches.clear()
        with LaunchingOps() as ops:
            sv.curvature(model, x)
        launches = len(cuda_gpu.launches) + len(ops.seen)
        assert cuda_gpu.launches
        assert sv.explain(model, x, device="cuda").launches == launches, ops.seen
        return launches

    return count


@pytest.mark.parametrize(("m", "n", "batch"), NARROW)
def test_a_narrow_network_takes_three_launches_at_most(m, n, batch, count_launches):
    assert count_launches(ResidualNetwork(m, n, n * n + 2), torch.randn(batch, m)) <= 3


@pytest.mark.parametrize(("m", "n", "batch"), WIDE)
def test_a_wide_network_takes_six_for_each_layer_at_most(m, n, batch, count_launches):
    model = ResidualNetwork(m, n, n * n + 2)
    layers = sum(isinstance(module, nn.Linear) for module in model.modules())
    assert count_launches(model, torch.randn(batch, m)) <= 6 * layers


def test_the_estimate_for_pose_is_close_to_its_count(cuda_gpu, monkeypatch):
    """Fewer channels and images than the paper's make the same ops, in the one chunk of each."""
    hourglass = StackedHourglass(HourglassConfig(joints=2, channels=4, stem_channels=4)).eval()
    crops, options = torch.randn(2, 3, 256, 256), {"at": hourglass.point, "strategy": "sweep"}
    cuda_gpu.executes, cuda_gpu.card = False, _card.H100
    estimate = sv.explain(hourglass, crops, device="cuda", **options).launches
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(_ops, "recording", lambda: False)
    sv.curvature(hourglass, crops, **options)
    cuda_gpu.launches.clear()
    with LaunchingOps() as ops:
        sv.curvature(hourglass, crops, **options)
    count = len(cuda_gpu.launches) + len(ops.seen)
    assert 0.95 * estimate <= count <= min(1.05 * estimate, 4000), (count, estimate)
