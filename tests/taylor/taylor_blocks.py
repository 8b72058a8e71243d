"""One small model for each rule. All map (B, 12) to (B, ...), so that they can be composed."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12


class Lambda(nn.Module):
    """``function(x, *parts)``, where the parts are modules or parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def shaped(shape, *layers):
    return nn.Sequential(nn.Unflatten(1, shape), *layers)


def grid(x):
    return x.view(-1, 3, 4)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def shaken(module):
    """``module`` with weights and statistics away from their initial ones and zeros."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.mul_(1 + torch.rand_like(tensor) / 2).add_(torch.rand_like(tensor) / 10)
    return module


def _write_through_views(x):
    y = x * 1
    view = grid(y)
    view[:, 1] += (view[:, 0] + 1).sin()
    view.transpose(1, 2)[:, 2].mul_(x[:, :3].cos())
    y[:, :2] = 0.5
    return y


def _fill_a_buffer(x):
    out = x.new_zeros(len(x), 5)
    out[:, 0] = x[:, 0] * x[:, 1]
    out[:, 1:4] += x[:, 2:5].exp()
    return out


def _mask_in_place(x):
    y = x.sin()
    y[x > 0.3] = 0.25
    return y


ACTIVATIONS = {
    **{
        name: getattr(nn, name)
        for name in (
            *("CELU", "ELU", "GELU", "Hardshrink", "Hardswish", "Hardtanh", "LeakyReLU"),
            *("LogSigmoid", "Mish", "PReLU", "ReLU", "ReLU6", "RReLU", "SELU", "SiLU", "Sigmoid"),
            *("Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink"),
        )
    },
    "GELU_tanh": lambda: nn.GELU("tanh"),
    "CELU_alpha": lambda: nn.CELU(0.75),
    "ELU_inplace": lambda: nn.ELU(1.3, inplace=True),
    "SiLU_inplace": lambda: nn.SiLU(inplace=True),
    "Softplus_beta": lambda: nn.Softplus(3, 2),
    "Threshold": lambda: nn.Threshold(0.1, -1),
}

_ANYWHERE = (
    *("abs", "asinh", "atan", "cos", "cosh", "deg2rad", "erf", "erfc", "exp", "exp2", "expm1"),
    *("frac", "neg", "sin", "sinc", "sinh", "square"),
)
_IN_UNIT_INTERVAL = (
    *("acos", "asin", "atanh", "digamma", "erfinv", "lgamma", "log", "log10", "log1p", "log2"),
    *("logit", "reciprocal", "rsqrt", "sqrt", "tan"),
)
_BINARY = ("add", "atan2", "hypot", "logaddexp", "maximum", "minimum", "mul", "sub", "fmax")

FUNCTIONS = {
    **{name: getattr(torch, name) for name in _ANYWHERE},
    **{name: lambda x, name=name: getattr(x.sigmoid(), name)() for name in _IN_UNIT_INTERVAL},
    **{f"{name}_": lambda x, n=name: getattr(x * 1, f"{n}_")() for name in ("exp", "sin", "erf")},
    **{name: lambda x, n=name: getattr(torch, n)(x[:, :6], x[:, 6:].sin()) for name in _BINARY},
    "ndtr": torch.special.ndtr,
    "arithmetic": lambda x: (2 - x) * 3 / (1 + x * x) - x / 4 + 1 / (2 + x.sin()),
    "powers": lambda x: x**3 + 2**x + (1 + x * x) ** 1.5 + (1 + x * x) ** x.tanh() + x**1 + x**0,
    "addcmul": lambda x: x.addcmul(x.sin(), x.cos(), value=2).addcdiv(x, x.exp()),
    "lerp": lambda x: torch.lerp(x, x.sin(), x.sigmoid()),
    "clamp": lambda x: x.clamp(-0.5, 0.7) * x.clamp(min=x.sin()),
    "where": lambda x: torch.where(x > 0, x.sin(), x * x) + x.where(x < 0.2, 1.0),
    "masked_fill": lambda x: x.masked_fill(x > 0.4, 2.0) * x,
    "comparison": lambda x: (x > 0).to(x.dtype) * x.exp() + x.round() * x,
    "detach": lambda x: x.detach().sin() * x * x,
    "broadcast": lambda x: grid(x) * grid(x)[:, :1] + grid(x)[:, :, :1] / (2 + grid(x).sin()),
    "outer": lambda x: x[:, :3, None] * x[:, None, 3:5],
    "glu": F.glu,
    "gate": lambda x: F.silu(x[:, :6]) * x[:, 6:],
    "softmax": lambda x: x.softmax(1),
    "softmax_axis": lambda x: grid(x).softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: grid(x).logsumexp(2),
    "normalize": lambda x: F.normalize(x),
    "cosine": lambda x: F.cosine_similarity(grid(x)[:, :2], grid(x)[:, 1:], 2),
    "norms": lambda x: grid(x).norm(dim=2) * grid(x).norm(1, 2) + grid(x).norm(3, 2),
    "squared_roots": lambda x: (grid(x).norm(dim=2) / 2).square() * (x[:, :3].abs() ** 2),
    "det": lambda x: torch.cat([grid(x), x[:, None, ::3].sin()], 1).det()[:, None],
    "sum_mean": lambda x: grid(x).sum(1) * grid(x).sin().mean(1) + x.square().sum(1, True),
    "var_std": lambda x: grid(x).var(2) + grid(x).std(2, correction=0),
    "extremes": lambda x: grid(x).amax(2) * grid(x).min(2).values + grid(x).median(2).values,
    "sort_topk": lambda x: x.sort(1).values[:, :4] * x.topk(4).values,
    "prod": lambda x: grid(x).prod(1),
    "cumulative": lambda x: x.cumsum(1).sin() + x.cos().cumprod(1) * x.cummax(1).values,
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "nanmean": lambda x: grid(x).sin().nanmean(2),
    "pairwise_distance": lambda x: F.pairwise_distance(grid(x), grid(x).sin()),
    "one_hot": lambda x: F.one_hot(x.argmax(1), WIDTH) * x.exp(),
    "polynomial": lambda x: (x[:, :3, None].relu() + 0.5) ** torch.arange(4.0, device=x.device),
    "unpool": lambda x: F.max_unpool1d(*F.max_pool1d(grid(x), 2, return_indices=True), 2).exp(),
    **{
        f"scatter_{how}": lambda x, how=how: (
            x[:, :4]
            .sin()
            .scatter_reduce(1, x.argsort(1) % 3, x * x, how, include_self=how == "sum")
        )
        for how in ("sum", "mean", "amax")
    },
    "split_stack": lambda x: torch.stack([a * b for a in x.chunk(2, 1) for b in x.split(6, 1)], 2),
    "unbind_cat": lambda x: torch.cat([r.sin() for r in grid(x).unbind(1)] + [x[:, ::5]], 1),
    "permute": lambda x: grid(x).permute(0, 2, 1).flatten(1) * x,
    "flip_roll": lambda x: x.flip(1) * x.roll(2, 1),
    "repeat": lambda x: x[:, :6].repeat(1, 2) * x[:, :4].repeat_interleave(3, 1),
    "index": lambda x: (
        x[:, [0, 3, 3, -1]] * x.index_select(1, torch.tensor([1, 2, 5, 5]).to(x.device))
    ),
    "gather": lambda x: x.gather(1, x.argsort(1)[:, :3]).exp(),
    "scatter": lambda x: x.scatter_add(1, x.argsort(1), x * x),
    "triangles": lambda x: grid(x).tril().sum(2) * grid(x).diagonal(0, 1, 2),
    "unfold": lambda x: x.unfold(1, 4, 3).sin(),
    "matmul": lambda x: grid(x) @ grid(x).sin().mT,
    "einsum": lambda x: torch.einsum("bij,bik->bjk", grid(x), grid(x)),
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:, 3:6]),
    "pad": lambda x: F.pad(x, (1, 2), value=0.5).exp(),
    **{
        f"pad_{mode}": lambda x, mode=mode: F.pad(grid(x), (2, 1), mode).exp()
        for mode in ("reflect", "replicate", "circular")
    },
    **{
        f"upsample_{mode}": lambda x, mode=mode: F.interpolate(
            x.view(-1, 2, 2, 3).sin(), (3, 5), mode=mode
        )
        for mode in ("nearest", "bilinear", "bicubic", "area")
    },
    "upsample_twice": lambda x: F.interpolate(x.view(-1, 2, 2, 3), scale_factor=2).sin(),
    "upsample_linear": lambda x: F.interpolate(grid(x), 5, mode="linear").sin(),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.view(-1, 4, 1, 3), 2).flatten(1) * x,
    "attention": lambda x: F.scaled_dot_product_attention(grid(x), grid(x).sin(), grid(x)),
    "masked_row": lambda x: F.scaled_dot_product_attention(
        *[grid(x)] * 3, torch.ones(3, 3, dtype=torch.bool, device=x.device).tril(-1)
    ),
    "causal": lambda x: F.scaled_dot_product_attention(*[grid(x)[:, None]] * 3, is_causal=True),
    "views_in_place": _write_through_views,
    "buffer": _fill_a_buffer,
    "mask_in_place": _mask_in_place,
    "plus_equals": lambda x: x.sin().add_(x).mul_(x).div_(2),
}

LAYERS = {
    "Linear": lambda: nn.Linear(WIDTH, 7),
    "Linear_tokens": lambda: shaped((3, 4), nn.Linear(4, 2, bias=False)),
    "Bilinear": lambda: Lambda(lambda x, layer: layer(x[:, :5], x[:, 5:]), nn.Bilinear(5, 7, 3)),
    "weight_first": lambda: Lambda(lambda x, w: w @ grid(x), weight(2, 3)),
    "weight_vector": lambda: Lambda(lambda x, w: (x * w + w) / (2 + w * w), weight(WIDTH)),
    "computed_weight": lambda: Lambda(lambda x, w: x @ w.softmax(0), weight(WIDTH, 5)),
    "BatchNorm1d": lambda: nn.BatchNorm1d(WIDTH),
    "BatchNorm2d": lambda: shaped((2, 2, 3), nn.BatchNorm2d(2, affine=False)),
    "Dropout": nn.Dropout,
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "LayerNorm_tokens": lambda: shaped((3, 4), nn.LayerNorm(4)),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH, 1e-5),
    "GroupNorm": lambda: shaped((4, 3), nn.GroupNorm(2, 4)),
    "InstanceNorm": lambda: shaped((3, 4), nn.InstanceNorm1d(3, affine=True)),
    "Conv1d": lambda: shaped((2, 6), nn.Conv1d(2, 3, 3, stride=2)),
    "Conv1d_same": lambda: shaped((2, 6), nn.Conv1d(2, 2, 3, padding="same", dilation=2)),
    "Conv2d": lambda: shaped((1, 3, 4), nn.Conv2d(1, 2, 3, 2, 1, padding_mode="reflect")),
    "Conv2d_1x1": lambda: shaped((2, 2, 3), nn.Conv2d(2, 3, 1)),
    "Conv2d_grouped": lambda: shaped((2, 2, 3), nn.Conv2d(2, 4, 2, padding=1, groups=2)),
    "Conv3d": lambda: shaped((1, 2, 2, 3), nn.Conv3d(1, 2, 2)),
    "ConvTranspose1d": lambda: shaped((4, 3), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2)),
    "ConvTranspose2d": lambda: shaped((3, 2, 2), nn.ConvTranspose2d(3, 1, 2, 2)),
    "ConvTranspose3d": lambda: shaped((3, 1, 2, 2), nn.ConvTranspose3d(3, 1, 2)),
    "MaxPool1d": lambda: shaped((2, 6), nn.MaxPool1d(3, 2, 1)),
    "MaxPool2d": lambda: shaped((1, 3, 4), nn.MaxPool2d(2, 1)),
    "MaxPool3d": lambda: shaped((1, 2, 2, 3), nn.MaxPool3d(2, 1)),
    "AvgPool1d": lambda: shaped((2, 6), nn.AvgPool1d(2)),
    "AvgPool2d": lambda: shaped((1, 3, 4), nn.AvgPool2d(2, 1, 1)),
    "AvgPool3d": lambda: shaped((1, 2, 2, 3), nn.AvgPool3d(2, 1)),
    "AdaptiveAvgPool2d": lambda: shaped((1, 3, 4), nn.AdaptiveAvgPool2d((2, 3))),
    "GlobalAvgPool": lambda: shaped((3, 2, 2), nn.AdaptiveAvgPool2d(1)),
    "AdaptiveMaxPool2d": lambda: shaped((1, 3, 4), nn.AdaptiveMaxPool2d(2)),
    "MultiheadAttention": lambda: Lambda(
        lambda x, layer: layer(grid(x), grid(x), grid(x))[0],
        nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "sequence_first": lambda: Lambda(
        lambda x, layer: layer(*[grid(x).transpose(0, 1)] * 3)[0].transpose(0, 1),
        nn.MultiheadAttention(4, 2),
    ),
    "TransformerEncoderLayer": lambda: shaped(
        (3, 4), nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True)
    ),
}

BLOCKS = {
    **ACTIVATIONS,
    **{name: lambda function=function: Lambda(function) for name, function in FUNCTIONS.items()},
    **LAYERS,
}


def stage(name, outputs):
    """A block, then a linear map to ``outputs`` numbers."""
    block = nn.Sequential(Lambda(torch.clone), BLOCKS[name](), nn.Flatten()).eval()
    size = block(torch.rand(2, WIDTH)).shape[1]
    return nn.Sequential(block, nn.Linear(size, outputs))


def mlp(m, n, *middle):
    """A float64 network with ``middle`` at its width of 8."""
    layers = nn.Linear(m, 8), nn.SiLU(), *middle, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, n)
    return shaken(nn.Sequential(*layers)).double()
