"""``backend="auto"`` runs a GPU kernel only once it has given its twin's results.

With no GPU, the CPU's kernels and Triton's interpreter stand in for a card's.
"""

import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from spatialvar_cuda.kernels import (
    _backend,
    _check,
    _first_use,
    _native,
    _triton_launch,
    choose_backend,
    contraction,
    gram,
    jacobian_gram,
    jet_activation,
    spatial_covariance,
)
from spatialvar_cuda.kernels._gram import op as gram_op

FAMILIES = ["gram", "contraction", "jet_activation", "gaussian"]
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using another backend")


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """No kernel has a verdict. The list gets each one that is then checked."""
    kernels, first_failure = [], _first_use._first_failure

    def noted(kernel):
        kernels.append(kernel)
        return first_failure(kernel)

    monkeypatch.setattr(_first_use, "DEVICE_TYPES", {"cpu", "cuda"})
    monkeypatch.setattr(_first_use, "_faults", {})
    monkeypatch.setattr(_first_use, "_reported", {})
    monkeypatch.setattr(_first_use, "_first_failure", noted)
    _backend._choose.cache_clear()
    yield kernels
    _backend._choose.cache_clear()


def replace_gram_kernel(monkeypatch, run):
    """``run(launch)`` stands in for each launch of the native kernel."""
    monkeypatch.setattr(gram_op, "launch", lambda *args: run(partial(_native.launch, *args)))


def write_nothing(launch):
    pass


def crash(launch):
    raise RuntimeError("no kernel image")


def exact_gram(rows):
    return rows.double() @ rows.double().mT


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_kernel_is_checked_once_and_then_runs(family, device, dtype, checked):
    choices = {choose_backend(family, "auto", device, dtype).name for _ in range(3)}
    assert choices == {"triton" if family == "contraction" and device == GPU else "native"}
    assert [(kernel.family, kernel.dtype) for kernel in checked] == [(family, dtype)]


def test_the_fused_executor_joins_by_its_name(checked):
    assert choose_backend("fused", "auto", CPU, torch.float32).name == "native"
    assert len(checked) == 1


@pytest.mark.parametrize("broken", [write_nothing, crash])
def test_a_broken_kernel_is_passed_over_with_one_warning(broken, device, monkeypatch):
    replace_gram_kernel(monkeypatch, broken)
    rows = torch.randn(3, 4, 5, device=device)
    with pytest.warns(RuntimeWarning, match="native kernel for gram") as caught:
        for each in (rows, rows, rows.double(), rows[:, :2]):
            assert_close(gram(each), exact_gram(each))
    assert sum("another backend" in str(warning.message) for warning in caught) == 1
    name, reason = choose_backend("gram", "auto", device, torch.float32)
    assert name == ("triton" if device == GPU else "torch") and "native kernel" in reason
    assert choose_backend("jet_activation", "auto", device, torch.float32).name == "native"


@pytest.mark.parametrize("error", [1e-3, math.nan, None])
def test_a_small_error_or_no_check_at_all_fails(error, monkeypatch):
    def run(backend):
        return [torch.ones(2) + (error if backend == "native" else 0)]

    checks = [_check.Check("off", run)] if error else []
    monkeypatch.setattr(_check, "first_use_checks", lambda *_: checks)
    with pytest.warns(RuntimeWarning, match="differs from its twin" if error else "has no check"):
        assert choose_backend("gram", "auto", CPU, torch.float32).name == "torch"


def test_a_backend_that_is_named_is_not_checked(device, checked):
    assert choose_backend("gram", "native", device, torch.float32).name == "native"
    assert not checked


def test_a_capture_gets_only_what_was_checked_before_it(checked, monkeypatch):
    choose_backend("gram", "auto", CPU, torch.float64)
    with monkeypatch.context() as during:
        during.setattr(_first_use, "capturing", lambda device: True)
        assert choose_backend("gram", "auto", CPU, torch.float32).name == "torch"
        assert choose_backend("gram", "auto", CPU, torch.float64, large=True).name == "native"
    assert len(checked) == 1
    assert choose_backend("gram", "auto", CPU, torch.float32).name == "native"


def test_a_full_card_is_no_verdict(monkeypatch):
    def run_out(launch):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as full:
        replace_gram_kernel(full, run_out)
        assert choose_backend("gram", "auto", CPU, torch.float32).name == "torch"
    assert choose_backend("gram", "auto", CPU, torch.float32).name == "native"


def test_a_check_that_asks_for_auto_does_not_wait_for_itself(monkeypatch):
    checks = [_check.Check("nested", lambda backend: [gram(torch.ones(1, 2, 3))])]
    monkeypatch.setattr(_check, "first_use_checks", lambda *_: checks)
    assert choose_backend("gram", "auto", CPU, torch.float32).name == "native"


def test_threads_share_one_check_and_one_warning(device, checked, monkeypatch):
    replace_gram_kernel(monkeypatch, crash)
    rows, start = torch.randn(3, 4, 5, device=device), threading.Barrier(4)

    def call(_):
        start.wait()
        return gram(rows)

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        assert_close(list(pool.map(call, range(4))), [exact_gram(rows)] * 4)
    assert sum("another backend" in str(warning.message) for warning in caught) == 1
    assert [kernel.backend for kernel in checked].count("native") == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_callers_state_and_the_check_do_not_see_each_other(family, device):
    def refuse(tensor):
        raise AssertionError("the check saved a tensor through the caller's hooks")

    def random_state():
        return torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == GPU else [])

    before = random_state()
    with (
        torch.inference_mode(),
        torch.autocast(device.type, torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(refuse, refuse),
        torch.device("meta"),
        FlopCounterMode(display=False) as counter,
    ):
        assert choose_backend(family, "auto", device, torch.float32).name != "torch"
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled(device.type)
    assert not counter.get_total_flops()
    assert_close(random_state(), before, rtol=0, atol=0)


def test_a_first_use_inside_a_backward_pass(device, checked):
    x, chosen = torch.ones(2, device=device, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: chosen.append(choose_backend("gram", "auto", device, x.dtype).name))
    y.sum().backward()
    assert chosen == ["native"] and len(checked) == 1


def differentiate(function, *tensors):
    leaves = [tensor.requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, torch.ones_like(out))


CALLS = {
    "wide gram": lambda new: gram(new(2, 20, 256)),
    "several tiles": lambda new: gram(new(1, 70, 33)),
    "gram in slices": lambda new: jacobian_gram(new(1, 5, 4100)),
    "gram backward": lambda new: differentiate(jacobian_gram, new(2, 17, 35)),
    "assembly": lambda new: differentiate(
        spatial_covariance, new(2, 3, 4), new(2, 3, 4, 4), new(2), new(2), new(2, 3, 3)
    ),
    "contraction": lambda new: contraction(new(3, 4, 50), new(4, 50), new(2, 4, 50)),
    "two sides": lambda new: contraction(new(40, 1, 64), None, new(3, 1, 64), new(3, 1, 64)),
    "jet": lambda new: jet_activation(
        new(96), None, new(2, 96), new(3, 96), torch.triu_indices(2, 2, device=new(1).device)
    ),
}


@pytest.mark.parametrize("runner", ["triton-cuda", "triton-cpu"], indirect=True)
@pytest.mark.parametrize("call", CALLS)
def test_a_miniature_runs_the_code_that_triton_compiles_for_its_call(call, runner, monkeypatch):
    if runner.device == CPU and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    launches, start, choose = {True: set(), False: set()}, _triton_launch._start, _backend._choose

    def specialised(value):
        if isinstance(value, int):
            return value == 1, value % 16 == 0
        return None if value is None else value.dtype

    def note(kernel, grid, device, args, options):
        pairs = zip(kernel.arg_names, args, strict=False)
        kinds = [specialised(v) for name, v in pairs if name not in ("batch", "n", "m", "count")]
        is_real = threading.current_thread() is threading.main_thread()
        launches[is_real].add((kernel, *kinds, *options.items()))
        start(kernel, grid, device, args, options)

    def triton_first(op, backend, device, dtype, beyond_native, large, variant):
        if backend == "auto":
            assert not _first_use.fault(_first_use.Kernel(op, "triton", device, dtype, variant))
            backend = "triton"
        return choose(op, backend, device, dtype, beyond_native, large, variant)

    with monkeypatch.context() as patch:
        patch.setattr(_triton_launch, "_start", note)
        patch.setattr(_backend, "_choose", triton_first)
        CALLS[call](partial(torch.randn, device=runner.device))
    assert launches[True] and launches[True] <= launches[False]


@pytest.mark.gpu
def test_one_broken_tile_leaves_the_others_to_triton(monkeypatch):
    start, started = _triton_launch._start, []

    def all_but_one(kernel, grid, device, args, options):
        start(kernel, grid, device, args, options)
        started.append(options["ROWS"])
        if options["ROWS"] == 32:
            args[0].mul_(1.01)

    monkeypatch.setattr(_triton_launch, "_start", all_but_one)
    broken, sound = (torch.randn(2, n, 1024, device=GPU) for n in (20, 9))
    with pytest.warns(RuntimeWarning, match="triton kernel for gram"):
        assert_close(gram(broken), exact_gram(broken))
    gram(sound)
    started.clear()
    assert_close([gram(sound), gram(broken)], [exact_gram(sound), exact_gram(broken)])
    assert started == [16]


@pytest.mark.gpu
def test_a_first_use_inside_a_real_capture(checked):
    rows = torch.randn(3, 4, 5, device=GPU)
    gram(rows, backend="torch")  # cuBLAS cannot start during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gram(rows)
    rows.normal_()
    graph.replay()
    assert_close(got, exact_gram(rows))
    assert not checked
    assert choose_backend("gram", "auto", GPU, torch.float32).name == "native"


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_neither_tf32_nor_a_ban_on_waiting_fails_a_check(family):
    torch.set_float32_matmul_precision("high")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert choose_backend(family, "auto", GPU, torch.float32).name != "torch"
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode(0)
        torch.set_float32_matmul_precision("highest")
