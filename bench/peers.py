"""Both curvature terms as others compute them, each in its best form.

All accumulate in float32 and build no autograd graph through the weights, which favours them.
"""

import copy
import functools
import importlib.util
from collections.abc import Callable

import torch
from harness import Contender
from torch import Tensor, nn
from torch.func import hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

PAPER = "paper"
TORCH_FUNC = "torch.func"
# Reverse over reverse comes first, as the reference: forward mode is wrong through layer_norm.
_NESTINGS = {"rev-rev": (jacrev, jacrev), "fwd-rev": (jacfwd, jacrev), "fwd-fwd": (jacfwd, jacfwd)}


def _per_sample(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """The model on one flat sample: in eval mode, frozen, and sharing the live weights."""
    shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    frozen = copy.deepcopy(model, shared).eval()
    return lambda sample: frozen(sample.view(1, *x.shape[1:])).flatten()


def _attending(function: Callable) -> Callable:
    """``function`` of the flat samples, with the attention that has second derivatives."""

    def run(x: Tensor):
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return function(x.flatten(1))
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    return run


def paper_terms(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's formulation: J and H by themselves, then the product of every two Hessians."""
    jacobians, hessians = vmap(jacrev(function))(x), vmap(hessian(function))(x)
    products = hessians[:, :, None] @ hessians[:, None]
    return jacobians @ jacobians.mT, products.diagonal(dim1=-2, dim2=-1).sum(-1)


def paper(model: nn.Module, x: Tensor) -> dict[str, Callable]:
    function = _per_sample(model, x)
    return {PAPER: lambda: paper_terms(function, x.flatten(1))}


def nested_terms(function: Callable, outer: Callable, inner: Callable) -> Callable:
    """One sample's two Grams, with J as a by-product of H. The transforms are torch's or JAX's."""

    def twice(sample):
        jacobian = inner(function)(sample)
        return jacobian, jacobian

    def terms(sample):
        hessians, jacobian = outer(twice, has_aux=True)(sample)
        rows = hessians.reshape(len(hessians), -1)
        return jacobian @ jacobian.T, rows @ rows.T

    return terms


def _batched(model: nn.Module, x: Tensor, nesting: str, chunk_size: int | None = None) -> Callable:
    terms = nested_terms(_per_sample(model, x), *_NESTINGS[nesting])
    return _attending(vmap(terms, chunk_size=chunk_size))


def torch_func(
    model: nn.Module,
    x: Tensor,
    nestings: tuple[str, ...] = tuple(_NESTINGS),
    chunk_size: int | None = None,
) -> dict[str, Callable]:
    suffix = f", chunks of {chunk_size}" if chunk_size else ""
    return {
        f"{TORCH_FUNC} {name}{suffix}": functools.partial(_batched(model, x, name, chunk_size), x)
        for name in nestings
    }


def torch_compile(model: nn.Module, x: Tensor, nesting: str) -> dict[str, Contender]:
    """Traced with ``make_fx`` first, since Dynamo raises on BatchNorm under these transforms."""

    @functools.cache
    def compiled() -> Callable:
        traced = make_fx(_batched(model, x, nesting))(x)
        for node in traced.graph.nodes:
            if node.target is torch.ops.aten._efficientzerotensor.default:
                node.target = torch.ops.aten.zeros.default  # Inductor would read a null pointer.
        traced.graph.eliminate_dead_code()
        traced.recompile()
        torch.compiler.reset()
        return torch.compile(traced, dynamic=False, fullgraph=True, options={"cpp_wrapper": True})

    return {f"torch.compile {nesting}": Contender(lambda: compiled()(x), compiles=True)}


def jitted_jax(
    model: nn.Module, x: Tensor, nestings: tuple[str, ...] = ("fwd-rev", "fwd-fwd")
) -> dict[str, Contender]:
    """None if JAX is not installed."""
    if importlib.util.find_spec("jax") is None:
        return {}
    import peers_jax

    return peers_jax.contenders(model, x, nested_terms, nestings)
