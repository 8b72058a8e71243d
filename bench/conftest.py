"""Options, fixtures and the final table of ``pytest bench``. See docs/benchmarks.md."""

import functools
import json
import os
from pathlib import Path

import measure
import pytest
import table
import torch
from harness import Race

ROWS = pytest.StashKey[list]()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")


def pytest_addoption(parser):
    add = parser.getgroup("spatialvar benchmarks").addoption
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--quick", action="store_true", help="rehearse: few and small cases, one round each")
    add("--budget", type=float, default=0.3, help="seconds of timing per contender and case")
    add("--seed", type=int, default=0, help="draws the random networks")
    add("--compile", action="store_true", help="add the peers that use torch.compile")
    add("--cuda-graphs", action="store_true", help="time every torch contender as a CUDA graph")
    add("--report", type=Path, help="write the results to this JSON file")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.stash[ROWS] = []
    config.option.benchmark_quiet = not config.option.benchmark_verbose
    # Only copies of the fixture run, one per contender.
    config.addinivalue_line("filterwarnings", "ignore:Benchmark fixture was not used")
    for notice in ("`torch.jit.script", "`torch._prims_common.check`"):  # from inside the peers
        config.addinivalue_line("filterwarnings", f"ignore:{notice}")
    if config.option.cuda_graphs and config.option.device != "cuda":
        raise pytest.UsageError("--cuda-graphs needs --device cuda")
    if config.option.device == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda was given, but torch finds no GPU")
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def device(pytestconfig):
    return torch.device(pytestconfig.option.device)


@pytest.fixture
def quick(pytestconfig):
    """Whether this is a rehearsal, in which a test shrinks or skips its large cases."""
    return pytestconfig.option.quick


@pytest.fixture
def with_compile(pytestconfig):
    """Whether to add the peers that use ``torch.compile``."""
    return pytestconfig.option.compile


@pytest.fixture
def race(benchmark, pytestconfig, device, quick):
    option = pytestconfig.option
    budget = 0.0 if quick or benchmark.disabled else option.budget
    return Race(benchmark, pytestconfig.stash[ROWS], device, budget, option.cuda_graphs)


@functools.cache
def _machine(config):
    processor = config.hook.pytest_benchmark_generate_machine_info(config=config)["cpu"]
    return measure.describe(torch.device(config.option.device), processor.get("brand_raw"))


def _report(config, finished):
    """The results so far, which also go to the file of ``--report``."""
    report = {
        "format": table.FORMAT,
        "machine": _machine(config),
        **{name: getattr(config.option, name) for name in ("quick", "seed", "budget", "compile")},
        "cuda_graphs": config.option.cuda_graphs,
        "finished": finished,
        "rows": config.stash[ROWS],
    }
    if path := config.option.report:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return report


def pytest_runtest_teardown(item):
    if item.config.option.report and item.config.stash[ROWS]:
        _report(item.config, finished=False)  # A run that is killed keeps its results.


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if config.stash[ROWS]:
        report = _report(config, finished=exitstatus == pytest.ExitCode.OK)
        terminalreporter.section("spatialvar beside its peers")
        terminalreporter.write(table.render(report, aligned=True))
