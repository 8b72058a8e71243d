"""Blocks, as in ``taylor_blocks``, that torch runs differently on a GPU."""

import torch
from taylor_blocks import BLOCKS, WIDTH, Lambda, grid, shaken
from torch import nn


def on_cpu(values):
    return torch.tensor(values, device="cpu")


def _sequence(kind, **options):
    layer = kind(4, 3, batch_first=True, **options)
    return Lambda(lambda x, layer: layer(grid(x))[0], layer)


RECURRENT = {
    "RNN": lambda: _sequence(nn.RNN),
    "GRU": lambda: _sequence(nn.GRU),
    "GRU_no_bias": lambda: _sequence(nn.GRU, bias=False),
    "LSTM": lambda: _sequence(nn.LSTM),
    "LSTM_deep": lambda: _sequence(nn.LSTM, num_layers=2, bidirectional=True, bias=False),
    "LSTM_projected": lambda: _sequence(nn.LSTM, proj_size=2),
    "GRUCell": lambda: Lambda(lambda x, cell: cell(x[:, :9], x[:, 9:]), nn.GRUCell(9, 3)),
    "LSTMCell": lambda: Lambda(
        lambda x, cell: torch.cat(cell(x[:, :6], (x[:, 6:9], x[:, 9:])), 1), nn.LSTMCell(6, 3)
    ),
    "GRU_held_fixed": lambda: Lambda(
        lambda x, cell: x.sin() * cell(x.detach()), nn.GRUCell(WIDTH, WIDTH)
    ),
}


def _assigning(index, value):
    def assign(x):
        y = x.sin() * 1
        y[index(x)] = value()
        return y * x

    return Lambda(assign)


class Unregistered(nn.Module):
    """``to`` does not move a plain attribute."""

    def __init__(self, values, use):
        super().__init__()
        self.held, self.use = on_cpu(values), use

    def forward(self, x):
        return self.use(x, self.held).sin()


STRAYS = {
    "cpu_scalar": lambda: Lambda(lambda x: (x / torch.sqrt(on_cpu(12.0))).sin()),
    "cpu_scalar_first": lambda: Lambda(lambda x: on_cpu(2.0) ** x * (on_cpu(1.0) - x)),
    "cpu_scalar_in_place": lambda: Lambda(lambda x: (x * 1).mul_(on_cpu(3.0)).sin()),
    "cpu_scalar_in_where": lambda: Lambda(lambda x: torch.where(x > 0, x.exp(), on_cpu(0.5))),
    "cpu_scalar_in_fill": lambda: Lambda(lambda x: x.masked_fill(x > 0.4, on_cpu(2.0)) * x),
    "cpu_scalar_in_test": lambda: Lambda(lambda x: (x > on_cpu(0.1)) * x.exp()),
    "cpu_indices": lambda: Lambda(lambda x: x[:, on_cpu([0, 2, 2])].sin()),
    "cpu_range": lambda: Lambda(lambda x: x[:, torch.arange(6, device="cpu") * 2].sin()),
    "cpu_table": lambda: Lambda(lambda x: (x * on_cpu([0.5, 2.0] * 6).to(x)).sin()),
    "assign_number": lambda: _assigning(lambda x: (slice(None), 0), lambda: 0.25),
    "assign_by_mask": lambda: _assigning(lambda x: x > 0.3, lambda: 0.25),
    "assign_by_list": lambda: _assigning(lambda x: (slice(None), [1, 4]), lambda: 0.25),
    "assign_cpu_row": lambda: _assigning(lambda x: (..., slice(2)), lambda: on_cpu([1.0, 2.0])),
    "cpu_attribute": lambda: Unregistered(1.5, torch.mul),
}
# These follow a CPU tensor of several numbers, so each replay copies it to the GPU.
UPLOADING = {"cpu_index_attribute": lambda: Unregistered([3, 1], lambda x, index: x[:, index])}

GPU_BLOCKS = BLOCKS | RECURRENT | STRAYS | UPLOADING


def around(name, m=3):
    """A network from ``m`` inputs to 2 outputs, with that block in its middle."""
    block = nn.Sequential(Lambda(torch.clone), GPU_BLOCKS[name](), nn.Flatten()).eval()
    size = block(torch.rand(2, WIDTH)).shape[1]
    layers = nn.Linear(m, WIDTH), nn.Tanh(), block, nn.Linear(size, 2), nn.SiLU()
    return shaken(nn.Sequential(*layers))
