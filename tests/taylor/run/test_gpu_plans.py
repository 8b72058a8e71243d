"""The plans that a GPU would get, which need none."""

import pytest
import torch
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.experiments.paper.networks import ResidualNetwork
from spatialvar_cuda.kernels import _card
from spatialvar_cuda.kernels._fused.gpu_schedule import best_gpu_schedule, gpu_schedules
from spatialvar_cuda.kernels._fused.packing import StepList
from spatialvar_cuda.kernels._fused.steps import Network
from spatialvar_cuda.pose import StackedHourglass
from spatialvar_cuda.taylor._options import Options
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.capture.record import record
from spatialvar_cuda.taylor.run.lowering import lower
from spatialvar_cuda.taylor.run.planner import Job, candidates, plan

CUDA = torch.device("cuda", 0)
CONSUMER = _card.Card("a consumer card", 132, 99 << 10, 24 << 30, 64)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(_card, "card_of", lambda d: _card.H100 if d.type == "cuda" else None)


def recorded(m, n, dtype=torch.float32):
    model, x = ResidualNetwork(m, n, n * n + 2).to(dtype), torch.randn(2, m, dtype=dtype)
    with torch.no_grad():
        return record(Problem.of(model, x, (), None))


def job(batch):
    return Job(batch, CUDA, 1, True, False, False)


@pytest.mark.parametrize("batch", [1, 32, 4096])
@pytest.mark.parametrize(("m", "n"), [(3, 9), (10, 10), (4, 14), (7, 21), (20, 20)])
def test_launches_of_the_papers_networks(m, n, batch):
    width = n * n + 2
    found = sv.explain(ResidualNetwork(m, n, width), torch.randn(batch, m), device="cuda")
    assert found.launches <= (3 if width <= 198 else 6 * 12)
    assert f"launches  {found.launches}" in str(found)


def test_the_cpu_has_no_launches():
    found = sv.explain(nn.Linear(2, 2), torch.randn(3, 2))
    assert found.launches is None and "launches" not in str(found)


def test_the_pose_terms_of_32_images_take_one_chunk():
    hourglass = StackedHourglass().eval()
    crops = torch.randn(1, 3, 256, 256).expand(32, -1, -1, -1)
    found = sv.explain(hourglass, crops, at=hourglass.point, device="cuda")
    assert 1000 < found.launches <= 4000
    assert not any("at a time" in reason for reason in found.reasons)


def test_the_default_limit_follows_free_memory(monkeypatch):
    program, sizes = recorded(20, 20), []
    for free in (64 << 30, 1 << 30, 1 << 26, 64 << 30):
        monkeypatch.setattr(_card, "free_bytes", lambda *_, free=free: free)
        sizes.append(plan(program, Options(), job(8192)).bytes)
        assert sizes[-1] <= 2 / 3 * free
    assert sizes[0] == sizes[3] > 2**30 > sizes[1] > sizes[2]
    assert plan(program, Options(memory_limit=2**25), job(8192)).bytes <= 2**25


def test_a_small_plan_does_not_ask_what_is_free(monkeypatch):
    program = recorded(3, 9)
    monkeypatch.setattr(_card, "free_bytes", lambda *_: 2**26)
    first = plan(program, Options(), job(32))
    monkeypatch.delattr(_card, "free_bytes")
    assert plan(program, Options(), job(32)) is first


@pytest.mark.parametrize("form", ["fused", "packed"])
def test_float64_is_priced_by_the_card(form, monkeypatch):
    def slowdown(card):
        monkeypatch.setattr(_card, "card_of", lambda _: card)
        single, double = (
            min(
                one.seconds
                for one in candidates(recorded(20, 20, dtype), Options(), job(1024))
                if one.form == form
            )
            for dtype in (torch.float32, torch.float64)
        )
        return double / single

    monkeypatch.setattr("spatialvar_cuda.kernels._native.why_unavailable", lambda _: None)
    assert slowdown(CONSUMER) > 2 * slowdown(CONSUMER._replace(float64=2))


@pytest.mark.parametrize("card", [_card.H100, CONSUMER, CONSUMER._replace(shared_bytes=48 << 10)])
def test_a_schedule_fits_its_card_and_its_limit(card):
    steps = lower(recorded(4, 14)).step_list("sweep", 2)
    for schedule in gpu_schedules(steps, 1000, card, 2**24):
        assert schedule.shared_bytes <= card.shared_bytes and schedule.workspace_bytes <= 2**24


def test_a_tile_is_never_too_large_to_index():
    steps = lower(recorded(20, 20)).step_list("jets", 2)
    schedule = best_gpu_schedule(steps, 10**6, _card.H100)
    assert 2**30 < schedule.workspace_bytes < 4 * 2**31


def test_a_pluggable_allocator_leaves_the_drivers_figure(monkeypatch):
    def unsupported(*_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getMemoryFraction")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (123, 1000))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", unsupported)
    assert _card.free_bytes(CUDA, CONSUMER) == 123


def test_a_weight_that_is_too_large_to_index_is_not_fused():
    net = Network(2, torch.float32)
    net.finish(net.linear(net.linear(net.input, 50_000, "weight"), 50_000, "weight"))
    assert best_gpu_schedule(StepList(net, "jets", 2), 1, _card.H100).seconds == float("inf")
