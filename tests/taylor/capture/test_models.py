"""Models as people write them: each gives the oracle's terms, or a refusal that names the cause."""

import copy
import functools
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from taylor_blocks import Lambda, mlp, shaken
from taylor_oracle import assert_terms, finite_differences, oracle
from torch import nn
from torch.nn.utils import prune

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.capture.record import record

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
every_strategy = pytest.mark.parametrize("strategy", ["auto", "jets", "sweep", "autodiff"])


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


@every_strategy
@pytest.mark.parametrize(("B", "m", "n"), [(1, 3, 2), (3, 1, 2), (3, 2, 1), (1, 1, 1), (3, 3, 3)])
def test_sizes_of_one_and_equal_sizes(B, m, n, strategy):
    model, x = mlp(m, n), rows(m, 2 * B).T[::2]
    assert_terms(sv.curvature(model, x, strategy=strategy), oracle(model, x))


@every_strategy
def test_an_empty_batch(strategy):
    for term in sv.curvature(mlp(3, 2), rows(0, 3), strategy=strategy):
        assert term.shape == (0, 2, 2)


@every_strategy
def test_scalar_inputs_and_squeezed_outputs(strategy):
    inner = mlp(1, 1)
    model, x = Lambda(lambda x, f: f(x[:, None]).squeeze(), inner), rows(4)
    assert_terms(sv.curvature(model, x, strategy=strategy), oracle(inner, x[:, None]))


@every_strategy
def test_train_mode_gives_eval_derivatives_and_changes_nothing(strategy):
    model, x = mlp(3, 2, nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval()), rows(4, 3)
    model[3].eval()
    modes = [module.training for module in model.modules()]
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    got = sv.curvature(model, x, strategy=strategy)
    assert torch.equal(torch.get_rng_state(), random)
    assert_terms(got, oracle(model, x))
    assert modes == [module.training for module in model.modules()]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


@every_strategy
def test_modes_are_restored_after_an_exception(strategy):
    model = mlp(3, 2, nn.BatchNorm1d(8), nn.Dropout().eval(), Lambda(lambda x: {}["missing"]))
    modes = [module.training for module in model.modules()]
    with pytest.raises((KeyError, ValueError), match="missing"):
        sv.curvature(model, rows(4, 3), strategy=strategy)
    assert modes == [module.training for module in model.modules()]


@every_strategy
def test_layer_norm_where_nested_forward_mode_is_wrong(strategy):
    def model(t):
        weight = t.new_tensor([1, 2])
        return F.layer_norm(torch.cat([t, 0 * t], 1), (2,), weight, eps=0.25).sum(1)

    got = sv.curvature(model, torch.tensor([[0.7]], dtype=torch.float64), strategy=strategy)
    assert got.hessian_gram.sqrt().item() == pytest.approx(0.7749142, abs=1e-7)


@every_strategy
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode, strategy):
    model = mlp(3, 2)
    with mode():
        cube = sv.curvature(lambda x: x**3, torch.tensor([[2.0]]), strategy=strategy)
        x = rows(2, 3)
        got = sv.curvature(model, x, strategy=strategy)
    assert [term.item() for term in cube] == pytest.approx([144, 144])
    assert_terms(got, oracle(model, x.clone()))


@every_strategy
def test_a_model_built_in_inference_mode(strategy):
    with torch.inference_mode():
        model, x = mlp(3, 2).eval(), rows(2, 3)
        got = sv.curvature(model, x, strategy=strategy)
        assert_terms(got, finite_differences(model, x), 1e-5)


@every_strategy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_reach_the_terms(dtype, strategy):
    model, x = mlp(3, 2).float(), torch.randn(4, 3)
    with torch.autocast("cpu", dtype):
        got = sv.curvature(model, x, strategy=strategy)
    assert_terms(got, oracle(model, x), 1e-4)


def test_half_precision_weights_are_expanded_in_float32():
    model, x = mlp(3, 2).bfloat16(), torch.randn(4, 3).bfloat16()
    assert_terms(sv.curvature(model, x), oracle(model, x), 1e-4)


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers(kind, strategy):
    recurrent = kind(2, 3, 2, batch_first=True, bidirectional=True)
    model, x = Lambda(lambda x, f: f(x)[0][:, -1, :4], recurrent).double(), rows(2, 3, 2)
    want = finite_differences(model, x)
    assert_terms(sv.curvature(model, x, strategy=strategy), want, 1e-5)
    assert_terms(sv.curvature(model.float(), x.float(), strategy=strategy), want, 1e-4)


@pytest.mark.parametrize("strategy", ["jets", "sweep", "autodiff"])
def test_transformer_encoder_with_a_padding_mask(strategy):
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.encoder = nn.Linear(2, 4), encoder

        def forward(self, x, padding):
            return self.encoder(self.embed(x), src_key_padding_mask=padding)[:, 0]

    model, x = shaken(Model()).double(), rows(2, 3, 2)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    got = sv.curvature(model, x, padding, strategy=strategy)
    assert_terms(got, oracle(model, x, padding))
    model.eval()
    assert_terms(got, finite_differences(lambda x: model(x, padding), x), 1e-4)


def test_a_relu_network_has_no_hessian_term_and_pays_for_none():
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 5))
    x = torch.randn(4, 30)
    got, explanation = sv.curvature(model, x), sv.explain(model, x)
    assert_terms(got, oracle(model, x), 1e-4)
    assert not got.hessian_gram.any()
    assert "exactly 0" in str(explanation)
    assert explanation.work == sv.explain(model, x, order=1).work


@every_strategy
def test_in_place_ops_leave_the_callers_x_alone(strategy):
    model, x = Lambda(lambda x, f: f(x.mul_(2).add_(1)), mlp(3, 2)), rows(4, 3)
    before = x.clone()
    assert_terms(sv.curvature(model, x, strategy=strategy), oracle(model, x))
    assert torch.equal(x, before)


@every_strategy
def test_shared_weights_hooks_and_parametrisations(strategy):
    shared = nn.Linear(8, 8)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    orthogonal = nn.utils.parametrizations.orthogonal(nn.Linear(8, 8))
    shared.register_forward_hook(lambda module, args, output: output.sin())
    normed.register_forward_pre_hook(lambda module, args: args[0] * args[0])
    model = nn.Sequential(mlp(3, 8), shared, normed, spectral, shared, orthogonal).double()
    x = rows(3, 3)
    for _ in range(2):
        assert_terms(sv.curvature(model, x, strategy=strategy), oracle(model, x))
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


@every_strategy
def test_a_function_that_calls_a_module_in_train_mode(strategy):
    inner, x = mlp(3, 2, nn.BatchNorm1d(8), nn.Dropout()), rows(4, 3)
    state = copy.deepcopy(inner.state_dict())
    for function in (
        lambda x: inner(x),
        lambda x: inner.forward(x),
        functools.partial(inner.forward),
    ):
        assert_terms(sv.curvature(function, x, strategy=strategy), oracle(inner, x))
    torch.testing.assert_close(inner.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in inner.modules())


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout()], ids=["norm", "dropout"])
def test_a_module_that_cannot_be_put_in_eval_mode_is_refused(layer, strategy):
    hidden = weakref.ref(layer)
    with pytest.raises(ValueError, match="pass the module"):
        sv.curvature(lambda x: hidden().forward(x), torch.randn(4, 3), strategy=strategy)
    assert not getattr(layer, "running_mean", torch.zeros(1)).any()


class Annealed(nn.Module):
    gain = 5.0

    def train(self, mode=True):
        self.gain = 5.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return (x * self.gain).tanh()


class Merging(nn.Linear):
    """Folds an update into its weight in eval mode, as LoRA layers do."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x.sum(1, keepdim=True))


@every_strategy
def test_modules_that_override_train(strategy):
    model, x = mlp(3, 2, Annealed(), Merging(8, 8)), rows(4, 3)
    weight = model[3].weight.clone()
    for _ in range(2):
        assert_terms(sv.curvature(model, x, strategy=strategy), oracle(model, x))
    assert model[2].gain == 5 and not model[3].merged and model[3].weight.equal(weight)


def test_an_offset_does_not_hide_dependence_on_the_row():
    body, positions, x = mlp(3, 2).float(), torch.randn(4, 3), torch.randn(4, 3)
    with pytest.warns(RuntimeWarning, match="does not give its output"):
        got = sv.curvature(lambda x: body(x + positions[: len(x)]) + 1e4, x)
    assert_terms(got, oracle(body, x + positions), 1e-4)


def test_backward_hooks_are_not_run():
    model, x = mlp(3, 2), rows(4, 3)
    want = oracle(model, x)
    model[1].register_full_backward_hook(lambda module, inner, outer: (-inner[0],))
    assert_terms(sv.curvature(model, x), want)
    assert model[1]._backward_hooks


def test_distances_and_polynomials_at_zero():
    centres, x = rows(30, 3), rows(2, 3) * torch.tensor([1, 0, 1])
    for model in (
        lambda x: torch.cdist(x, centres[:4]),
        lambda x: torch.cdist(x[:, None], centres, 3.0),
        lambda x: (x[:, :, None] ** torch.arange(4.0)).sum(1),
    ):
        assert_terms(sv.curvature(model, x), finite_differences(model, x), 1e-5)


def test_a_model_that_takes_its_own_gradient():
    energy, x = mlp(3, 1), rows(4, 3)

    def force(x):
        return torch.autograd.grad(energy(x).sum(), x, create_graph=True)[0]

    functional = torch.func.grad(lambda x: energy(x).sum())
    for model in (force, functional):
        with pytest.warns(RuntimeWarning, match="calls autograd"):
            got = sv.curvature(model, x)
        assert_terms(got, oracle(functional, x))


def test_a_sparse_context():
    matrix, x = rows(3, 3), rows(3, 3)

    def model(x, matrix):
        return (matrix @ x.T).T.sin()

    with pytest.warns(RuntimeWarning, match="sparse"):
        got = sv.curvature(model, x, matrix.to_sparse())
    assert_terms(got, oracle(lambda x: model(x, matrix), x))


def test_a_loop_that_fills_a_buffer_costs_no_more_than_its_length():
    def work(steps):
        def rollout(x):
            out = x.new_zeros(len(x), steps, 3)
            for step in range(steps):
                out[:, step] = (x + out[:, step - 1]).sin()
            return out.sum(1)

        x = rows(2, 3)
        assert_terms(sv.curvature(rollout, x), finite_differences(rollout, x), 1e-5)
        return sum(node.size for node in record(Problem.of(rollout, x, (), None)).nodes)

    assert work(40) < 4.5 * work(10)


def test_a_compiled_model():
    model, x = mlp(3, 2), rows(4, 3)
    compiled = torch.compile(model, backend="eager")
    for wrapped in (compiled, nn.Sequential(compiled)):
        assert_terms(sv.curvature(wrapped, x), oracle(model, x))


MIXERS = {
    "mean": lambda: Lambda(lambda x: (x - x.mean(0)).sin()),
    "softmax": lambda: Lambda(lambda x: x.softmax(0)),
    "roll": lambda: Lambda(lambda x: x * x.roll(1, 0)),
    "cumsum": lambda: Lambda(lambda x: x.cumsum(0).sin()),
    "scale": lambda: Lambda(lambda x: x.sin() / x.abs().max()),
    "faint": lambda: Lambda(lambda x: x.sin() + 1e-9 * x.mean(0)),
    "statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "recurrent": lambda: Lambda(lambda x, f: f(x)[0], nn.GRU(4, 4)),
}


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_samples_is_refused(name, strategy):
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(MIXERS[name]().double(), rows(5, 4), strategy=strategy)


def test_mixing_is_found_after_a_call_with_one_sample():
    model = MIXERS["mean"]()
    sv.curvature(model, rows(1, 4))
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, rows(3, 4))


@every_strategy
@pytest.mark.parametrize(
    "model",
    [torch.Tensor.detach, lambda x: x.data.sin(), torch.ones_like],
)
def test_an_output_cut_off_from_x_is_refused(model, strategy):
    with pytest.raises(ValueError, match="does not depend on x"):
        sv.curvature(model, rows(3, 2), strategy=strategy)


def test_a_lazy_module_is_refused_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(2), nn.Tanh())
    with pytest.raises(ValueError, match="no weights yet"):
        sv.curvature(model, torch.randn(3, 2))
    assert model[0].has_uninitialized_params()


def test_dependence_on_the_batch_size_is_found_behind_a_zeroed_layer():
    model, x = nn.Sequential(Lambda(lambda x: x / len(x)), mlp(3, 2)), rows(4, 3)
    nn.init.zeros_(model[1][-1].weight)
    with pytest.warns(RuntimeWarning, match="does not give its output"):
        sv.curvature(model, x)
    nn.init.ones_(model[1][-1].weight)
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_a_hook_recomputes():
    model, x = mlp(3, 2), rows(3, 3)
    nn.utils.weight_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    for _ in range(3):
        assert_terms(sv.curvature(model, x), finite_differences(model, x), 1e-5)
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


def test_noise_in_eval_mode_is_refused():
    with pytest.raises(ValueError, match="random numbers"):
        sv.curvature(lambda x: x + torch.randn_like(x), rows(3, 2))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class CubeOnce(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


class CubeInNumPy(Cube):
    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(3 * np.square(ctx.saved_tensors[0].detach().numpy()))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Softsign())


def branching(x):
    return x.sin() if x.abs().max() < 100 else x


SLOW = {
    "linalg_inv": (lambda: Lambda(lambda x: (x.diag_embed() + 3).inverse().sum(1)), None),
    "Cube": (lambda: Lambda(Cube.apply), Lambda(lambda x: x**3)),
    "TorchScript": (scripted, nn.Softsign()),
    "into Python": (lambda: Lambda(branching), Lambda(torch.sin)),
    "complex|fft": (lambda: Lambda(lambda x: torch.fft.fft(x).real.sin()), None),
}


@pytest.mark.parametrize("cause", SLOW)
def test_the_slow_path_is_exact_and_warns_once(cause):
    make, equivalent = SLOW[cause]
    first, x = mlp(3, 4), rows(3, 3)
    model = nn.Sequential(first, make())
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        sv.curvature(model, x)
        got = sv.curvature(model, x)
    assert [w.filename for w in caught if w.category is RuntimeWarning] == [__file__]
    assert_terms(got, oracle(nn.Sequential(first, equivalent or make()), x))
    assert sv.explain(model, x).strategy == "autodiff"
    with pytest.raises(ValueError, match=cause):
        sv.curvature(model, x, strategy="jets")


@pytest.mark.parametrize("function", [CubeOnce, CubeInNumPy])
def test_a_backward_pass_that_hides_its_curvature_is_refused(function):
    model, x = nn.Sequential(mlp(3, 4), Lambda(function.apply), mlp(4, 2)), rows(3, 3)
    with pytest.raises(ValueError, match=function.__name__):
        sv.curvature(model, x)
    got = sv.curvature(model, x, order=1, strategy="autodiff")
    assert_terms(got[:1], finite_differences(model, x), 1e-5)


def test_a_registered_function_is_fast():
    model, x = nn.Sequential(mlp(3, 4), Lambda(lambda x: CubeOnce.apply(x))), rows(3, 3)
    sv.register_rule(CubeOnce, lambda x: x**3)
    try:
        assert_terms(sv.curvature(model, x, strategy="jets"), finite_differences(model, x), 1e-5)
        sv.register_rule(CubeOnce, lambda x: x**2)
        with pytest.raises(ValueError, match="does not give its output"):
            sv.curvature(model, x, strategy="jets")
    finally:
        sv.register_rule(CubeOnce, None)


def test_registered_ops_and_modules_are_fast():
    @torch.library.custom_op("taylor_tests::swish", mutates_args=())
    def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
        return x * (beta * x).sigmoid()

    class Hidden(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.sin(x.detach().numpy()))

    model, x = nn.Sequential(mlp(3, 4), Lambda(lambda x: swish(x, 2.0)), Hidden()), rows(3, 3)
    rules = {
        torch.ops.taylor_tests.swish: lambda x, beta: x * (beta * x).sigmoid(),
        Hidden: lambda module, x: x.sin(),
    }
    try:
        for rule in rules.items():
            sv.register_rule(*rule)
        assert_terms(sv.curvature(model, x), finite_differences(model, x), 1e-5)
    finally:
        for target in rules:
            sv.register_rule(target, None)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([[1.0]], {}, "x must be a torch.Tensor"),
        (torch.ones(2, 3, dtype=torch.int64), {}, "floating-point"),
        (torch.tensor([[0, 0, 0], [0, torch.inf, 0]]).double(), {}, "row 1"),
        (rows(2, 3), {"strategy": "fast"}, "strategy must be one of"),
        (rows(2, 3), {"backend": "cuda"}, "backend"),
        (rows(2, 3), {"order": 3}, "order must be 1 or 2"),
        (rows(2, 3), {"probes": 4}, "probes is for"),
        (rows(2, 3), {"at": "nowhere"}, "must name a submodule"),
        (rows(2, 3), {"memory_limit": 0}, "memory_limit"),
        (rows(2, 3), {"input_covariance": rows(2)}, r"shape \(m,\)"),
        (rows(2, 3), {"input_covariance": -torch.eye(3)}, "positive semi-definite"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sv.curvature(mlp(3, 2), x, **options)
