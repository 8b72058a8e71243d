"""The layer's training step on compiled kernels, and what ``"auto"`` does about a wrong one."""

import re

import corruptions
import pytest
import torch
from comparison import agree
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.kernels import _first_use
from spatialvar_cuda.kernels._check import TOLERANCE

pytestmark = pytest.mark.emulated


def readme_step(dtype, backend):
    """The loss, the covariance and all the gradients as one vector."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 4))
    x, y = torch.randn(256, 3), torch.randn(256, 4)
    y[::7, 1] = torch.nan
    layer = sv.SpatialVariance(model, in_features=3, out_features=4, backend=backend).to(dtype)
    x, y = x.to(dtype), y.to(dtype)
    dist = layer.initialize(x, y)(x)
    loss = -dist.log_prob(y).mean()
    loss.backward()
    return loss, dist.covariance_matrix, torch.cat([p.grad.flatten() for p in layer.parameters()])


def bodies(gpu):
    """The name of the functor of each kernel that has run."""
    pattern = "Resident|Forward|Backward|Step|Gram|Contraction|Jet"
    return {name for launch in gpu.launches for name in re.findall(pattern, launch.name)}


@pytest.fixture(scope="module")
def twins_step():
    """Its wider scope has it run before any kernel is emulated."""
    return readme_step(torch.float64, "torch")


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_readmes_step_matches_the_twins(dtype, twins_step, cuda_gpu):
    assert agree(readme_step(dtype, "auto"), twins_step, dtype)
    assert bodies(cuda_gpu) == {"Resident", "Forward", "Backward"}


def test_the_readmes_step_matches_the_twins_on_triton(twins_step, triton_gpu):
    assert agree(readme_step(torch.float32, "triton"), twins_step, torch.float32)
    assert "gram_kernel" in {launch.name for launch in triton_gpu.launches}


@pytest.fixture
def first_use(monkeypatch):
    """The check of a GPU's kernels covers CPU tensors too, and has no verdicts yet."""
    monkeypatch.setattr(_first_use, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(_first_use, "_faults", {})
    monkeypatch.setattr(_first_use, "_reported", {})


@pytest.mark.filterwarnings("error")
def test_a_sound_kernel_passes_its_first_use(cuda_gpu, first_use):
    model, x = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 4)), torch.randn(5, 3)
    want = sv.curvature(model, x, backend="torch")
    assert agree(sv.curvature(model, x), want, x.dtype)
    assert len(cuda_gpu.launches) > 1
    cuda_gpu.launches.clear()
    assert agree(sv.curvature(model, x), want, x.dtype)
    assert bodies(cuda_gpu) == {"Resident"}


def test_a_corrupted_fused_kernel_is_passed_over_with_one_warning(cuda_gpu, first_use):
    cuda_gpu.corrupt = corruptions.forget_sums  # Only the fused executor uses tensor cores.
    model, x = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 4)), torch.randn(5, 3)
    want = sv.curvature(model, x, backend="torch")
    assert not agree(sv.curvature(model, x, backend="native"), want, x.dtype)
    with pytest.warns(RuntimeWarning, match="fused .* differs from its twin") as warned:
        for _ in range(2):
            assert agree(sv.curvature(model, x), want, x.dtype)
    assert len(warned) == 1


def test_a_corrupted_gaussian_kernel_is_passed_over_with_one_warning(cuda_gpu, first_use):
    cuda_gpu.corrupt = corruptions.subtract_products
    mean, y, factor = torch.randn(5, 3), torch.randn(5, 3), torch.randn(5, 3, 8)

    def density(backend):
        return [sv.Gaussian(mean, factor @ factor.mT, backend=backend).log_prob(y)]

    assert not agree(density("native"), density("torch"), y.dtype)
    with pytest.warns(RuntimeWarning, match="gaussian .* differs from its twin") as warned:
        for _ in range(2):
            assert agree(density("auto"), density("torch"), y.dtype)
    assert len(warned) == 1
