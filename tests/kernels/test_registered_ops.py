"""The kernels as ``torch.library`` ops: under opcheck, the compiler and CUDA graphs."""

import pytest
import torch

from spatialvar_cuda.kernels import (
    choose_backend,
    contraction,
    gram,
    hessian_gram,
    jacobian_gram,
    jet_activation,
    spatial_covariance,
)


def op_cases(device):
    def draw(*shape):
        return torch.randn(shape, device=device)

    J, H, k, square = draw(4, 3, 2), draw(4, 3, 2, 2), draw(4), draw(4, 3, 3)
    pairs = torch.triu_indices(2, 2, device=device)
    return [
        ("gram", (J, True)),
        ("gram", (H.transpose(0, 1), False)),
        ("assembly", (J, H, k, draw(4), square.mT)),
        ("gram_backward", (square, H.mT, k, True, True)),
        ("gram_backward", (square, J, None, True, False)),
        ("contraction", (draw(3, 4, 5), draw(4, 5), draw(2, 4, 5), None)),
        ("contraction", (draw(3, 4, 5), None, draw(2, 4, 5), draw(2, 4, 5))),
        ("jet_activation", (draw(5), draw(5), draw(5, 2).T, None, pairs)),
    ]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_opcheck(backend, device):
    for name, args in op_cases(device):
        results = torch.library.opcheck(getattr(torch.ops.spatialvar, name), (*args, backend))
        assert set(results.values()) == {"SUCCESS"}, name


def test_ops_check_their_arguments_when_called_directly():
    for name, (first, second, *rest) in op_cases("cpu"):
        if isinstance(second, torch.Tensor):
            with pytest.raises(ValueError, match="must have shape"):
                getattr(torch.ops.spatialvar, name)(first, second[1:], *rest, "native")


def everything(J, H, k1, k2, k3):
    return spatial_covariance(J, H, k1, k2, k3) + jacobian_gram(J) * hessian_gram(H)


def leaves(batch, device):
    shapes = [(3, 2), (3, 2, 2), (), (), (3, 3)]
    return [torch.randn(batch, *shape, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, tensors):
    out = function(*tensors)
    return out, *torch.autograd.grad(out.square().sum(), tensors)


def test_compiles_to_one_graph_for_any_batch(device):
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (5, 7):
        tensors = leaves(batch, device)
        want = with_gradients(everything, tensors)
        torch.testing.assert_close(with_gradients(compiled, tensors), want)


def test_an_exported_program_needs_no_op_of_ours_and_takes_any_batch():
    class Terms(torch.nn.Module):
        def forward(self, cotangents, left):
            slope, pairs = left[0].flatten(), torch.triu_indices(2, 2)
            first, _ = jet_activation(slope, slope, left.flatten(1), None, pairs)
            return gram(contraction(cotangents, None, first.view_as(left)))

    batch = {1: torch.export.Dim("batch")}
    example = torch.randn(3, 4, 5), torch.randn(2, 4, 5)
    program = torch.export.export(Terms(), example, dynamic_shapes=(batch, batch))
    assert "spatialvar" not in program.graph_module.code
    tensors = torch.randn(3, 7, 5), torch.randn(2, 7, 5)
    torch.testing.assert_close(program.module()(*tensors), Terms()(*tensors), rtol=1e-4, atol=1e-4)


def test_meta_tensors_give_shapes():
    assert everything(*leaves(4, "meta")).shape == (4, 3, 3)


def test_gradients_with_no_memory_behind_them():
    J = torch.randn(2, 3, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(jacobian_gram(J).sgn().sum(), J)
    assert not grad.any()


def test_a_lazily_negated_view_is_not_misread():
    values = torch.randn(1, 2, 3, dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match=r"lazy or fake tensor. Pass its clone\(\)"):
        contraction(values, None, torch.ones(1, 2, 3))


def test_a_named_backend_runs_or_raises():
    cpu = torch.device("cpu")
    assert choose_backend("gram", "auto", cpu, torch.float32).name == "native"
    name, reason = choose_backend("gram", "auto", cpu, torch.float16)
    assert name == "torch" and "float16" in reason
    with pytest.raises(RuntimeError, match='backend="native" cannot run gram: .*float16'):
        jacobian_gram(torch.zeros(1, 1, 1).half(), backend="native")
    with pytest.raises(RuntimeError, match="no native kernels for meta tensors"):
        choose_backend("gram", "native", torch.device("meta"), torch.float32)
    with pytest.raises(ValueError, match="backend must be one of .*, got 'cuda'"):
        jacobian_gram(torch.zeros(1, 1, 1), backend="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "triton"])
def test_cuda_graph_replays_on_new_values(backend):
    shapes = [(3, 1, 2000), (2, 1, 2000), (2000,)]
    tensors = cotangents, left, slope = [torch.randn(shape, device="cuda") for shape in shapes]
    pairs = torch.triu_indices(2, 2, device="cuda")

    def step(backend):
        first, _ = jet_activation(slope, slope, left[:, 0], None, pairs, backend=backend)
        return gram(contraction(cotangents, None, first[:, None], backend=backend), backend=backend)

    step(backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(backend)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    want = step("torch")
    assert (got - want).norm() <= 1e-4 * want.norm()
