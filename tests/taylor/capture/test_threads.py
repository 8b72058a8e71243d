"""Threads that serve, threads that write, forks and Ctrl-C."""

import copy
import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from taylor_blocks import Lambda, mlp, shaken
from taylor_oracle import assert_terms, oracle
from torch import nn
from torch.testing import assert_close

import spatialvar_cuda as sv
from spatialvar_cuda.pose import HourglassConfig, PoseModel
from spatialvar_cuda.taylor import api

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
GAIN, HISTORY = 1.0, []


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def beside(serve, write, threads=4, calls=12):
    """Each thread calls ``serve(step)``, while this one calls ``write(count)`` again and again."""
    with ThreadPoolExecutor(threads) as pool:
        steps = [range(k, threads * calls, threads) for k in range(threads)]
        jobs = [pool.submit(lambda mine: list(map(serve, mine)), mine) for mine in steps]
        for count in itertools.count():
            write(count)
            if all(job.done() for job in jobs):
                return [result for job in jobs for result in job.result()]


def network():
    return shaken(mlp(3, 2, nn.BatchNorm1d(8), nn.LayerNorm(8))).eval()


@pytest.mark.parametrize(
    ("options", "assign"),
    [({}, False), ({}, True), ({"at": "0"}, False), ({"strategy": "autodiff"}, False)],
)
def test_four_threads_serve_while_a_fifth_reloads_weights(options, assign):
    model, x = network(), torch.randn(50, 3).double()
    layer = sv.SpatialVariance(model, 8 if "at" in options else 3, 2, **options).eval()
    states = [network().state_dict() for _ in range(3)]

    def reload(count):
        if count:  # The last write must still be there.
            assert_close(model.state_dict(), states[(count - 1) % 3], rtol=0, atol=0)
        model.load_state_dict(copy.deepcopy(states[count % 3]), assign=assign)

    def serve(step):
        with torch.no_grad():
            return layer(x[: 2 + step]).covariance_matrix

    assert all(result.isfinite().all() for result in beside(serve, reload, calls=6))
    assert_close(layer(x).covariance_matrix, copy.deepcopy(layer)(x).covariance_matrix)


def test_a_reload_that_overlaps_every_replay_is_no_error(monkeypatch):
    model, x, execute = network(), torch.randn(4, 3).double(), api.execute
    usual, other = copy.deepcopy(model.state_dict()), network()

    def overlapped(*arguments):
        model.load_state_dict(other.state_dict())
        terms = execute(*arguments)
        model.load_state_dict(usual)
        return terms

    monkeypatch.setattr(api, "execute", overlapped)
    got = sv.SpatialVariance(model, 3, 2).precompute(x)
    assert_terms((got.jacobian_gram, got.hessian_gram), oracle(other, x))


class Named(nn.Module):
    def forward(self, x):
        return (x * GAIN).sin() * (1 + 0 * len(HISTORY))


def test_another_threads_writes_to_python_state_are_kept(monkeypatch):
    model, x = nn.Sequential(Named(), nn.Dropout()), torch.randn(50, 3).double()
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    monkeypatch.setitem(globals(), "HISTORY", [])
    model.note = 0

    def write(count):
        global GAIN
        assert (GAIN, len(HISTORY), model.note) == (1.0 + count, count, count)
        assert model[1].training == (count % 2 == 0)
        GAIN, model.note = GAIN + 1, count + 1
        HISTORY.append(count)
        model.train(count % 2 == 1)
        threading.Event().wait(1e-3)

    beside(lambda step: sv.curvature(model, x[: 2 + step]), write, threads=2)
    assert_terms(sv.curvature(model, x), oracle(model, x))


def test_another_thread_trains_as_if_it_were_alone():
    model, x = mlp(3, 2, nn.BatchNorm1d(8)), torch.randn(50, 3).double()
    alone = copy.deepcopy(model)

    def train(count):
        assert model(x).equal(alone(x))

    beside(lambda step: sv.curvature(model, x[: 2 + step]), train, threads=2, calls=6)
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_threads_share_a_layer_with_at():
    layer, x = sv.SpatialVariance(network(), 8, 2, at="0").eval(), torch.randn(60, 3).double()

    def serve(step):
        return layer(x[step : step + 1 + step % 5]).covariance_matrix

    got = beside(serve, lambda _: copy.deepcopy(layer))
    assert_close(got, [serve(step) for k in range(4) for step in range(k, 48, 4)], rtol=0, atol=0)
    assert not layer.model[0]._forward_hooks


@pytest.mark.parametrize("training", [False, True])
def test_threads_share_a_pose_model(training):
    config = HourglassConfig(joints=14, channels=4, stacks=1, heatmap_size=8)
    model = PoseModel(config).train(training)
    image = torch.randint(256, (40, 40, 3), dtype=torch.uint8).numpy()
    state = copy.deepcopy(model.state_dict())

    def serve(step):
        return model.predict(image, (step, 5, 20, 20)).covariance_matrix

    got = beside(serve, lambda _: threading.Event().wait(0.01), calls=2)
    assert_close(got, [serve(step) for k in range(4) for step in (k, k + 4)])
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training == training for module in model.modules())


def process_state():
    modules, functions = vars(nn.Module), vars(torch.autograd.Function)["apply"]
    flags = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, gc.isenabled()
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return modules["_call_impl"], functions, flags, modes, torch.is_grad_enabled(), sys.getprofile()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_is_being_recorded():
    inside, go_on, before = threading.Event(), threading.Event(), process_state()
    parent, x = os.getpid(), torch.randn(3, 3).double()

    def waits(x):
        if os.getpid() == parent:
            inside.set()
            go_on.wait(60)
        return x

    model = mlp(3, 2, nn.BatchNorm1d(8))
    want = oracle(model, x)
    model.append(Lambda(waits))

    def child():
        torch.set_num_threads(1)
        assert process_state() == before and all(module.training for module in model.modules())
        assert_terms(sv.curvature(model, x), want)

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        job = pool.submit(sv.curvature, model, x)
        assert inside.wait(60)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
        go_on.set()
        assert_terms(job.result(), want)
    assert process.exitcode == 0


def interrupted(call, at):
    """Raise KeyboardInterrupt as function ``at`` of the call begins. Returns how many began."""
    count = 0

    def tracer(frame, event, argument):
        nonlocal count
        if frame.f_globals["__name__"].startswith("spatialvar_cuda"):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        call()
    finally:
        sys.settrace(outer)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("options", [{}, {"at": "0"}, {"strategy": "autodiff"}])
def test_ctrl_c_at_any_moment_leaves_everything_as_it_was(options):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh(), nn.Dropout().eval())
    start, x = sv.SpatialVariance(model, 3, 3, **options), torch.randn(3, 3)
    modes, before = [module.training for module in start.modules()], process_state()
    want = copy.deepcopy(start).precompute(x).hessian_gram
    total = interrupted(lambda: copy.deepcopy(start).precompute(x), None)
    stopped = 0
    for at in random.Random(0).sample(range(1, total), 25):
        layer = copy.deepcopy(start)
        try:
            interrupted(lambda layer=layer: layer.precompute(x), at)
        except KeyboardInterrupt:
            stopped += 1
        assert process_state() == before
        assert [module.training for module in layer.modules()] == modes
        assert_close(layer.precompute(x).hessian_gram, want)
    assert stopped >= 20  # Python drops one that it raises while it closes a generator.


def test_ctrl_c_inside_torch_waits_for_the_next_op(capsys):
    def model(x):
        signal.getsignal(signal.SIGINT)(signal.SIGINT, types.SimpleNamespace(f_globals=vars(torch)))
        print("waited")
        y = x.sin()
        print("too far")
        return y

    before, usual = process_state(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sv.curvature(model, torch.randn(2, 2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert capsys.readouterr().out == "waited\n" and process_state() == before
