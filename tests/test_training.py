import copy
import io
import math

import pytest
import torch
from torch import nn

from spatialvar_cuda.training import Batches, Learner, Plateau, train


def line(rows=65, device="cpu"):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0)).to(device)
    return x, x @ torch.tensor([[2.0], [-1.0]], device=device)


def learner(device="cpu", lr=0.1, **options):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).to(device)
    return Learner(model, lambda x, y: (model(x) - y).square().mean(), lr=lr, **options)


def test_batches_hold_each_row_once_and_never_a_lone_row():
    rows = torch.arange(65)
    batches = Batches(rows, -rows, batch_size=32)
    first = list(batches)
    assert [len(a) for a, _ in first] == [32, 33]
    assert all(torch.equal(a, -b) for a, b in first)
    assert torch.equal(torch.cat([a for a, _ in first]).sort().values, rows)
    batches.set_epoch(1)
    assert not torch.equal(next(iter(batches))[0], first[0][0])


def test_steps_equal_a_plain_adamw_loop():
    batches, ours = Batches(*line(), batch_size=16), learner(weight_decay=0.01)
    model = copy.deepcopy(ours.module)
    train([ours], batches, 3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for epoch in range(3):
        batches.set_epoch(epoch)
        for x, y in batches:
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.module.weight, model.weight)


@pytest.mark.parametrize("breakdown", ["nan", "error"])
def test_one_divergence_leaves_the_others_untouched(breakdown):
    model, steps = nn.Linear(2, 1), iter(range(100))

    def loss(x, y):
        late = next(steps) >= 5
        if late and breakdown == "error":
            torch.linalg.cholesky(-torch.eye(2))
        return model(x).sum() * (math.nan if late else 1.0)

    broken, beside, alone = Learner(model, loss, lr=0.1), learner(), learner()
    train([broken, beside], Batches(*line(), batch_size=16), 4)
    train([alone], Batches(*line(), batch_size=16), 4)
    assert broken.record.diverged.startswith("epoch 2")
    assert beside.record == alone.record


def test_an_error_on_the_first_step_is_raised():
    def loss(x, y):
        raise ValueError("wrong shape")

    with pytest.raises(ValueError, match="wrong shape"):
        train([Learner(nn.Linear(2, 1), loss, lr=0.1)], [line()], 1)


def test_early_stopping_can_end_on_the_starting_weights():
    scores = iter([1.0, 2.0, 3.0, 4.0])
    stopping = learner(validate=lambda: next(scores), patience=2)
    start = stopping.module.weight.clone()
    train([stopping], [line()], 50)
    assert stopping.record.scores == [2.0, 3.0]
    assert torch.equal(stopping.module.weight, start)


def test_resuming_equals_an_unbroken_run():
    batches, options = Batches(*line(), batch_size=16), {"lr": 1.0, "plateau": Plateau(patience=0)}
    unbroken, killed, resumed = (learner(**options) for _ in range(3))
    train([unbroken], batches, 12)
    train([killed], batches, 5)
    file = io.BytesIO()
    torch.save(killed.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train([resumed], batches, 12)
    assert resumed.optimizer.param_groups[0]["lr"] < 1.0
    assert resumed.record == unbroken.record


def test_an_exhausted_generator_is_named():
    with pytest.raises(RuntimeError, match="restarts"):
        train([learner()], iter([line()]), 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_cuda_graph_tracks_the_eager_run():
    options = {"device": "cuda", "lr": 1.0, "plateau": Plateau(patience=0)}
    eager, graphed = learner(**options), learner(cuda_graph=True, **options)
    train([eager, graphed], Batches(*line(70, "cuda"), batch_size=16), 10)
    assert graphed.record.losses == pytest.approx(eager.record.losses, rel=1e-3, abs=1e-6)
