"""How ``curvature`` grows with the batch, and whether it keeps to ``memory_limit``."""

import functools

import measure
import pytest
import torch
import workloads
from harness import nudger

import spatialvar_cuda as sv

GROWING = {
    "paper": workloads.PAPER_SHAPES[0]._replace(name="the paper's network, m=3 n=9"),
    "cnn": workloads.CNN._replace(name="CNN"),
    "transformer": workloads.TRANSFORMER._replace(name="Transformer block"),
    "layer_norm": workloads.LAYER_NORM._replace(name="LayerNorm MLP"),
    "head": workloads.HEAD._replace(name="head"),
}
LIMITED = {
    **GROWING,
    "paper": workloads.PAPER_SHAPES[-1]._replace(name="the paper's network, m=n=20"),
}
# Resident memory moves by about this much from call to call, so a smaller peak is only noise.
NOISE_BYTES = 1e6


@pytest.mark.parametrize("key", GROWING)
def test_growth_with_the_batch(key, race, device, quick):
    workload, group = GROWING[key], "curvature, from B=32 to 3,200"
    batches = (2, 4) if quick else (32, 3200)
    model, x = workload._replace(shape=(batches[-1], *workload.shape[1:])).on(device)
    small, large = (
        race(
            group,
            f"{workload.name}, B={batch}",
            functools.partial(sv.curvature, model, x[:batch]),
            {},
            between=nudger(model),
        )["ours"]
        for batch in batches
    )
    linear = batches[1] / batches[0]
    race.figure(
        group, f"{workload.name}, growth in time", large["median"] / small["median"], "x", linear
    )
    if small["peak_bytes"] is not None:
        growth = large["peak_bytes"] / max(small["peak_bytes"], NOISE_BYTES)
        race.figure(group, f"{workload.name}, growth in peak memory", growth, "x", linear)


@pytest.mark.parametrize("megabytes", [32, 256])
@pytest.mark.parametrize("key", LIMITED)
def test_memory_limit(key, megabytes, race, device, quick):
    workload = LIMITED[key]
    batch = 2 if quick else 8 * workload.shape[0]
    model, x = workload._replace(shape=(batch, *workload.shape[1:])).on(device)
    want = sv.curvature(model, x)
    sv.curvature(model, x, memory_limit=megabytes * 1e6)
    with measure.peak_memory(device) as peak:
        got = sv.curvature(model, x, memory_limit=megabytes * 1e6)
    for ours, theirs in zip(got, want, strict=True):
        assert torch.dist(ours, theirs) <= 1e-4 * theirs.norm()
    used = None if peak.bytes is None else peak.bytes / 1e6
    case = f"{workload.name}, B={batch}, {megabytes} MB"
    race.figure("peak memory under memory_limit", case, used, "MB", megabytes)
