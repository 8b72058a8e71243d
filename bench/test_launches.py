"""What a GPU call of ``curvature`` asks of the host. Neither figure needs a GPU."""

import copy

import pytest
import torch
import workloads
from harness import Contender, Target

import spatialvar_cuda as sv
from spatialvar_cuda.kernels import _card, _native


@pytest.mark.parametrize("workload", workloads.PAPER_SHAPES, ids=lambda workload: workload.name)
def test_launches(workload, race, device):
    model, x = workload.on(device)
    layers = workloads.linear_layers(model)
    most = 3 if layers[0].out_features <= 198 else 6 * len(layers)
    launches = sv.explain(model, x, device="cuda").launches
    race.figure("launches on a GPU", workload.name, launches, "launches", at_most=most)


def test_host_time(race, device, monkeypatch):
    """A GPU call whose kernel does nothing, beside a whole CPU call for one sample."""
    workload = workloads.PAPER_SHAPES[0]
    model, x = workload.on(device)
    on_cpu, sample = copy.deepcopy(model).cpu(), x[:1].cpu()
    loaded, card_of = _native.extension(), _card.card_of
    kernels = loaded.targets["cuda" if x.is_cuda else loaded.cpu_target]
    kernel = kernels["fused_f32"]
    if x.is_cuda:
        sv.curvature(model, x)  # The first use checks the real kernel.

    def switch(stubbed):
        monkeypatch.setitem(kernels, "fused_f32", (lambda *_: 0) if stubbed else kernel)
        card = card_of(torch.device("cuda"))
        monkeypatch.setattr(_card, "card_of", (lambda _: card) if stubbed else card_of)

    race(
        "host time of a GPU call",
        workload.name,
        Contender(lambda: sv.curvature(model, x), lambda: switch(True)),
        {
            "a CPU call at B=1": Contender(
                lambda: sv.curvature(on_cpu, sample), lambda: switch(False)
            )
        },
        targets=[Target(1)],
        tolerance=None,
    )
