"""The benchmarks' fully connected networks in JAX, jitted with the weights as arguments."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness import Contender
from torch import Tensor, nn

from spatialvar_cuda.experiments.networks import ResidualBlock, ResidualNetwork

_NESTINGS = {"fwd-rev": (jax.jacfwd, jax.jacrev), "fwd-fwd": (jax.jacfwd, jax.jacfwd)}
_ACTIVATIONS = {
    nn.ELU: jax.nn.elu,
    nn.GELU: functools.partial(jax.nn.gelu, approximate=False),
    nn.Mish: jax.nn.mish,
    nn.ReLU: jax.nn.relu,
    nn.Sigmoid: jax.nn.sigmoid,
    nn.SiLU: jax.nn.silu,
    nn.Softplus: jax.nn.softplus,
    nn.Tanh: jnp.tanh,
}


def _forward(module: nn.Module, path: str, weights: dict, h: jax.Array) -> jax.Array:
    def child(name: str, h: jax.Array) -> jax.Array:
        return _forward(module.get_submodule(name), f"{path}{name}.", weights, h)

    def own(name: str) -> jax.Array:
        return weights[path + name]

    match module:
        case nn.Linear():
            return own("weight") @ h + own("bias")
        case nn.BatchNorm1d():
            scale = own("weight") * jax.lax.rsqrt(own("running_var") + module.eps)
            return (h - own("running_mean")) * scale + own("bias")
        case nn.LayerNorm():
            return (h - h.mean()) * jax.lax.rsqrt(h.var() + module.eps) * own("weight") + own(
                "bias"
            )
        case nn.Sequential():
            for name, _ in module.named_children():
                h = child(name, h)
            return h
        case ResidualBlock():
            hidden = child("activation", child("first", h))
            return h + child("activation", child("norm", child("second", hidden)))
        case ResidualNetwork():
            z = child("stem", h)
            return child("output", child("blocks", z + child("activation", z)))
    return _ACTIVATIONS[type(module)](h)


def contenders(model: nn.Module, x: Tensor, nested_terms: Callable) -> dict[str, Contender]:
    device = jax.devices("gpu" if x.is_cuda else "cpu")[0]
    live = {name: t for name, t in model.state_dict().items() if t.is_floating_point()}
    arguments = []

    def refresh() -> None:
        """Handing over the new weights is not timed, as if they had been JAX's all along."""
        arrays = {name: t.cpu().numpy().copy() for name, t in live.items()}, x.cpu().numpy().copy()
        arguments[:] = jax.block_until_ready(jax.device_put(arrays, device))

    def contender(outer: Callable, inner: Callable) -> Contender:
        @jax.jit
        def terms(weights: dict, batch: jax.Array) -> tuple:
            function = functools.partial(_forward, model, "", weights)
            return jax.vmap(nested_terms(function, outer, inner))(batch)

        return Contender(lambda: jax.block_until_ready(terms(*arguments)), refresh, compiles=True)

    return {f"JAX {name}": contender(*nesting) for name, nesting in _NESTINGS.items()}
