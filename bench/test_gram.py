"""The Gram matrices and the assembly beside plain PyTorch, and the two kernels of the engine."""

import pytest
import torch
from harness import Target

import spatialvar_cuda as sv
from spatialvar_cuda import kernels

SHAPES = [(32, 9, 3), (256, 14, 4), (32, 20, 20), (32, 28, 64)]


def bmm(rows):
    rows = rows if rows.dim() == 3 else rows.flatten(2)
    return torch.bmm(rows, rows.mT)


def plain_assembly(jacobian, hessian, k1, k2, k3):
    slope = torch.addcmul(k3, k1[:, None, None], bmm(jacobian))
    return torch.addcmul(slope, k2[:, None, None], bmm(hessian))


def both_passes(function, tensors, grad):
    def run():
        out = function(*tensors)
        return out, *torch.autograd.grad(out, tensors, grad)

    return run


@pytest.mark.parametrize(("B", "n", "m"), SHAPES)
@pytest.mark.parametrize(
    ("ours", "plain", "taken", "ratio"),
    [
        (sv.jacobian_gram, bmm, [0], 1),
        (sv.hessian_gram, bmm, [1], 1),
        (sv.spatial_covariance, plain_assembly, range(5), 2),
    ],
    ids=["jacobian_gram", "hessian_gram", "spatial_covariance"],
)
def test_gram(ours, plain, taken, ratio, B, n, m, race, device, quick, with_compile):
    if quick and (B, n, m) != SHAPES[0]:
        pytest.skip("rehearsal")
    hessian = torch.randn(B, n, m, m)
    everything = torch.randn(B, n, m), hessian + hessian.mT, *torch.rand(2, B), torch.randn(B, n, n)
    fixed = [everything[index].to(device) for index in taken]
    leaves = [tensor.clone().requires_grad_() for tensor in fixed]
    grad = torch.randn(B, n, n, device=device)
    peers = {"bmm" if plain is bmm else "plain PyTorch": plain}
    if with_compile and plain is not bmm:
        peers["compiled PyTorch"] = torch.compile(plain, dynamic=False)
    columns = sum(tensor[0, 0].numel() for tensor in fixed[:2])
    flops = B * n * (n + 1) * columns
    race(
        ours.__name__,
        f"B={B} n={n} m={m}, forward",
        lambda: ours(*fixed),
        {name: lambda peer=peer: peer(*fixed) for name, peer in peers.items()},
        targets=[Target(ratio)],
        flops=flops,
    )
    race(
        ours.__name__,
        f"B={B} n={n} m={m}, with backward",
        both_passes(ours, leaves, grad),
        {name: both_passes(peer, leaves, grad) for name, peer in peers.items()},
        targets=[Target(ratio)],
        flops=flops + 2 * B * n * n * columns,
    )


@pytest.mark.parametrize(
    ("n", "m", "B", "N"), [(20, 20, 32, 402), (12, 256, 8, 256), (28, 64, 1, 65536)]
)
def test_contraction(n, m, B, N, race, device, quick):
    N = 64 if quick else N
    tensors = [torch.randn(shape, device=device) for shape in [(n, B, N), (B, N), (m, B, N)]]
    peers = {"plain PyTorch": lambda: kernels.contraction(*tensors, backend="torch")}
    if device.type == "cuda":
        peers["our CUDA C++"] = lambda: kernels.contraction(*tensors, backend="native")
    race(
        "contraction",
        f"B={B} n={n} m={m} N={N}",
        lambda: kernels.contraction(*tensors),
        peers,
        flops=B * n * N * m * (m + 1),
    )


def test_jet_activation(race, device):
    m, size = 10, 32 * 102
    pairs = torch.triu_indices(m, m, device=device)
    shapes = [(size,), (size,), (m, size), (pairs.shape[1], size)]
    tensors = *(torch.randn(shape, device=device) for shape in shapes), pairs
    race(
        "jet_activation",
        f"m={m} R={size}",
        lambda: kernels.jet_activation(*tensors),
        {"plain PyTorch": lambda: kernels.jet_activation(*tensors, backend="torch")},
    )
