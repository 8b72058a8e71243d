"""The passes off the CPU, and under ``torch.export``."""

import pytest
import torch
from gpu_blocks import around
from taylor_oracle import assert_terms, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor._options import Options
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.capture.record import record
from spatialvar_cuda.taylor.run.execute import execute
from spatialvar_cuda.taylor.run.planner import Job, candidates
from spatialvar_cuda.taylor.run.seed import Seed

KINDS = ["BatchNorm1d", "Conv2d", "MaxPool2d", "TransformerEncoderLayer", "buffer", "index"]


@pytest.mark.parametrize("name", KINDS)
def test_a_replay_stays_on_its_device_and_reads_no_value(name):
    """On the meta device, a stray CPU tensor or a read of a value raises."""
    x = torch.empty(2, 20, device="meta")
    program = record(Problem.of(around(name, 20).to("meta"), x, (), None))
    for options in (Options(), Options("sketch")):
        for plan in candidates(program, options, Job(2, x.device, 1, True, False, False)):
            with torch.no_grad():
                terms = execute(program, plan, [x], Seed(20), options, trace=True)
            assert all(term.is_meta for term in terms)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("Conv2d", "sweep"), ("atan2", "jets"), ("matmul", "sweep"), ("buffer", "jets")],
)
def test_an_exported_model_serves_any_batch(name, strategy):
    class Terms(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = around(name).eval()

        def forward(self, x):
            return tuple(sv.curvature(self.model, x, strategy=strategy))

    module, x = Terms(), torch.randn(5, 3)
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(module, (x[:3].clone(),), dynamic_shapes=shapes).module()
    for rows in (x, x[:1]):
        assert_terms(exported(rows), oracle(module.model, rows), 1e-4)
