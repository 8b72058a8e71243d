"""The benchmarks' networks in JAX, jitted with the weights as arguments.

Each layer has only the options that workloads.py uses. The parity check catches any other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness import Contender
from torch import Tensor, nn

from spatialvar_cuda.experiments.paper.networks import ResidualBlock, ResidualNetwork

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
            return h @ own("weight").T + own("bias")
        case nn.BatchNorm1d():
            scale = own("weight") * jax.lax.rsqrt(own("running_var") + module.eps)
            return (h - own("running_mean")) * scale + own("bias")
        case nn.LayerNorm():
            scale = jax.lax.rsqrt(h.var(-1, keepdims=True) + module.eps)
            return (h - h.mean(-1, keepdims=True)) * scale * own("weight") + own("bias")
        case nn.Conv2d():
            image = jax.lax.conv(h[None], own("weight"), module.stride, "SAME")[0]
            return image + own("bias")[:, None, None]
        case nn.AvgPool2d():
            side = module.kernel_size
            return h.reshape(len(h), h.shape[1] // side, side, -1, side).mean((2, 4))
        case nn.Flatten():
            return h.ravel()
        case nn.MultiheadAttention():
            projected = h @ own("in_proj_weight").T + own("in_proj_bias")
            q, k, v = projected.reshape(len(h), 3, module.num_heads, -1).transpose(1, 2, 0, 3)
            mixed = jax.nn.softmax(q @ k.mT * module.head_dim**-0.5) @ v
            return child("out_proj", mixed.swapaxes(0, 1).reshape(h.shape))
        case nn.TransformerEncoderLayer():
            h = child("norm1", h + child("self_attn", h))
            return child("norm2", h + child("linear2", _ACTIVATIONS[nn.GELU](child("linear1", h))))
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


def contenders(
    model: nn.Module, x: Tensor, nested_terms: Callable, nestings: tuple[str, ...]
) -> dict[str, Contender]:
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
            def function(sample: jax.Array) -> jax.Array:
                return _forward(model, "", weights, sample.reshape(x.shape[1:]))

            return jax.vmap(nested_terms(function, outer, inner))(batch.reshape(len(x), -1))

        return Contender(lambda: jax.block_until_ready(terms(*arguments)), refresh, compiles=True)

    return {f"JAX {name}": contender(*_NESTINGS[name]) for name in nestings}
