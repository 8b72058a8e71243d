"""The dense executor against nested reverse mode in float64."""

import copy
import functools
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dense_programs import NEEDS_POSITIVE, SCALARS, Builder, random_program

from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._check import TOLERANCE
from spatialvar_cuda.kernels._fused import executor as _dense
from spatialvar_cuda.kernels._fused import twin as _dense_twin
from spatialvar_cuda.kernels._fused.executor import DENSE_FUNCTIONS, DenseProgram, Instruction

STRATEGIES = ("jets", "sweep")
TARGETS = [name for name in _native.CPU_TARGETS if name in _native.extension().targets]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    loaded = _native.extension()._replace(cpu_target=request.param)
    monkeypatch.setattr(_native, "extension", lambda: loaded)


@pytest.fixture(autouse=True)
def _dirty_workspace(monkeypatch):
    """Scratch memory starts as NaN, and is followed by a fence that must survive."""
    handed_out = []

    def workspace(size):
        handed_out.append(torch.full((size + 256,), 255, dtype=torch.uint8))
        return handed_out[-1]

    monkeypatch.setattr(_dense, "_workspace", workspace)
    yield
    assert all((memory[-256:] == 255).all() for memory in handed_out)


def assert_close(got, want, dtype):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype is torch.float64 and ours.shape == theirs.shape
        assert (ours - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()


def assert_matches(builder, x, want, scale=None):
    program = builder.program()
    for dtype, strategy in itertools.product(TOLERANCE, STRATEGIES):
        tensors = [tensor.to(dtype) for tensor in builder.tensors]
        seeds = None if scale is None else scale.to(dtype)
        run = functools.partial(
            program.run, x.to(dtype), tensors, strategy, scale=seeds, trace=True
        )
        assert_close(run(order=2), want, dtype)
        assert_close(run(order=1), [want[0], 0 * want[1], 0 * want[2]], dtype)


@functools.cache
def random_case(seed):
    builder = random_program(seed)
    m = builder.sizes[0]
    x = builder.normal(m, builder.random.choice([1, 2, 3, 7, 19, 33])).T
    scale = builder.normal(2 * m)[::2] if seed % 2 else None
    return builder, x, _dense_twin.terms(builder.program(), x, builder.tensors, scale), scale


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed, target):
    assert_matches(*random_case(seed))


@pytest.mark.parametrize("seed", range(6))
def test_every_tile_and_team(seed, target, monkeypatch):
    """The choices that the cost model passes over on this machine are right too."""
    builder, x, want, scale = random_case(seed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    offered = _dense.schedules
    for choice in range(15):

        def forced(*args, choice=choice):
            found = offered(*args)
            return [found[choice % len(found)]]

        monkeypatch.setattr(_dense, "schedules", forced)
        assert_matches(builder, x, want, scale)


def test_fixed_rows_have_values_and_no_derivatives(target):
    builder = Builder(3)
    gain = builder.emit("fixed", size=5, tensors=(builder.normal(5, 19).T,))
    extra = builder.emit("fixed", size=20, tensors=(builder.normal(1, 20).expand(19, -1),))
    hidden = builder.linear(builder.emit("concat", extra, 0, size=23), 5)
    builder.linear(builder.emit("tanh", builder.emit("mul", gain, hidden)), 2)
    x, scale = builder.normal(19, 3), builder.normal(3)
    want = _dense_twin.terms(builder.program(), x, builder.tensors, scale)
    assert_matches(builder, x, want, scale)
    with pytest.raises(ValueError, match=r"shape \(18, 5\)"):
        builder.program().run(x[1:], builder.tensors, "jets", 2)


def mlp(m, widths, function, n):
    builder, register = Builder(m), 0
    for width in widths:
        register = builder.function(builder.linear(register, width), function)
    builder.linear(register, n)
    return builder


@pytest.mark.parametrize(("m", "widths", "n"), [(2, (530, 130), 3), (40, (70, 9), 13)])
def test_layers_deeper_and_wider_than_a_panel(m, widths, n, target):
    builder = mlp(m, widths, "elu", n)
    x = builder.normal(3, m)
    assert_matches(builder, x, _dense_twin.terms(builder.program(), x, builder.tensors))


@pytest.mark.parametrize("name", DENSE_FUNCTIONS)
def test_functions_pointwise_with_kinks_and_tails(name, target):
    x = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-100, -30, -1e-3, 1e-3, 30, 100])])
    x = x[x > 0] if name in NEEDS_POSITIVE else x[x < 40] if name == "exp" else x
    scalars = {**SCALARS, "hardtanh": (-0.75, 1.0)}.get(name, ())
    program = DenseProgram(1, [Instruction(name, 1, (0,), scalars=scalars)])
    slopes, _, bends = _dense_twin.terms(program, x[:, None], [])
    for dtype, strategy in itertools.product(TOLERANCE, STRATEGIES):
        got = program.run(x[:, None].to(dtype), [], strategy, 2, trace=True)
        tolerance = {"rtol": TOLERANCE[dtype], "atol": TOLERANCE[dtype] / 100}
        torch.testing.assert_close(got[0].sqrt(), slopes.sqrt(), **tolerance)
        torch.testing.assert_close(got[2], bends, **tolerance)


@pytest.mark.parametrize(
    "instructions",
    [
        [],
        [Instruction("max", 1, (0,))],
        [Instruction("sum", 1, (0,))],
        [Instruction("mul", 3, (0, 0))],
        [Instruction("sin", 3, (0,)), Instruction("sum", 1, (1,))],
        [Instruction("sin", 3, (0,)), Instruction("add", 3, (1, 1))],
        [Instruction("sin", 3, (0,)), Instruction("cos", 3, (0,))],
    ],
)
def test_degenerate_programs(instructions):
    builder = Builder(3)
    builder.instructions = instructions
    x = builder.normal(5, 3)
    assert_matches(builder, x, _dense_twin.terms(builder.program(), x, []))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("function", ["relu", "hardtanh", "tanh", "elu"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_own_sample_only(strategy, function, bad):
    builder = mlp(3, (8, 8), function, 2)
    program, x = builder.program(), builder.normal(6, 3)
    clean = program.run(x, builder.tensors, strategy, 2, trace=True)
    x[4, 1] = bad
    others = torch.arange(6) != 4
    spoiled = program.run(x, builder.tensors, strategy, 2, trace=True)
    for got, want in zip(spoiled, clean, strict=True):
        assert got[4].isnan().all() and torch.equal(got[others], want[others])


@pytest.mark.parametrize("name", DENSE_FUNCTIONS)
def test_a_nan_bias_reaches_the_terms(name, target):
    program = DenseProgram(2, [Instruction("affine", 2, (0,), (-1, 0)), Instruction(name, 2, (1,))])
    terms = program.run(torch.ones(1, 2), [torch.tensor([0, torch.nan])], "jets", 2, trace=True)
    assert all(term.isnan().all() for term in terms)


def test_a_relu_network_pays_nothing_for_order_two():
    builder = mlp(5, (16, 16), "relu", 3)
    program = builder.program()
    assert not program.curved
    for strategy in STRATEGIES:
        assert not program.run(builder.normal(4, 5), builder.tensors, strategy, 2)[1].any()
        first, second = (program.seconds(strategy, order, 32, torch.float32) for order in (1, 2))
        assert first == second


def test_weights_are_read_on_every_call():
    builder = mlp(3, (8,), "tanh", 2)
    program, x = builder.program(), builder.normal(4, 3)
    program.run(x, builder.tensors, "sweep", 2)
    for tensor in builder.tensors:
        tensor.mul_(1.5)
    want = _dense_twin.terms(program, x, builder.tensors)
    assert_close(program.run(x, builder.tensors, "sweep", 2, trace=True), want, torch.float32)


def test_an_empty_batch():
    builder = mlp(3, (8,), "tanh", 2)
    terms = builder.program().run(torch.empty(0, 3), builder.tensors, "jets", 2, trace=True)
    assert [term.shape for term in terms] == [(0, 2, 2), (0, 2, 2), (0, 2)]


def test_the_workspace_is_bounded_in_batch_and_yields_to_a_limit():
    size = functools.partial(mlp(6, (64, 64), "tanh", 4).program().workspace_bytes, "sweep", 2)
    free = size(4096, torch.float32)
    assert size(409600, torch.float32) <= 2 * free
    assert size(4096, torch.float32, free // 2) <= free // 2


def test_copies_and_threads_give_the_same_bits(monkeypatch):
    monkeypatch.undo()
    builder, x, _, _ = random_case(3)
    program = builder.program()
    programs = [program, copy.deepcopy(program), pickle.loads(pickle.dumps(program))] * 4
    with ThreadPoolExecutor(3) as pool:
        grams = list(pool.map(lambda one: one.run(x, builder.tensors, "sweep", 2)[1], programs))
    assert all(torch.equal(gram, grams[0]) for gram in grams)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (Instruction("erf", 3, (0,)), "is not one of"),
        (Instruction("tanh", 3, (1,)), "must read registers"),
        (Instruction("tanh", 4, (0,)), "must have size 3"),
        (Instruction("add", 3, (0,)), "takes 2 sources"),
        (Instruction("linear", 3, (0,), (-1,)), "tensors"),
        (Instruction("gather", 1, (0,), index=(3,)), "must index"),
        (Instruction("linear", 3, (0,), (0, 0)), "read both as"),
    ],
)
def test_malformed_programs_are_refused(instruction, message):
    with pytest.raises(ValueError, match=message):
        DenseProgram(3, [instruction])


def test_wrong_arguments_are_refused():
    run = DenseProgram(3, [Instruction("linear", 2, (0,), (0,))]).run
    x, weight = torch.ones(4, 3), torch.ones(2, 3)
    for error, message, arguments in [
        (ValueError, "shape", (x[:, :2], [weight], "jets", 2)),
        (ValueError, "shape", (x, [weight.T], "jets", 2)),
        (TypeError, "dtype", (x, [weight.double()], "jets", 2)),
        (ValueError, "on cpu", (x, [weight.to("meta")], "jets", 2)),
        (TypeError, "float32 or float64", (x.half(), [weight], "jets", 2)),
        (ValueError, "reads 1 tensors", (x, [], "jets", 2)),
        (ValueError, "strategy", (x, [weight], "sketch", 2)),
        (ValueError, "order", (x, [weight], "jets", 3)),
    ]:
        with pytest.raises(error, match=message):
            run(*arguments)
