import copy
import io
import math

import pytest
import torch
from torch import nn

import spatialvar_cuda as sv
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


def gaussian_learner(lr=0.1, validate=None, **options):
    """Its loss raises a ``ValueError`` for a wrong shape, and for a mean that is not finite."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def loss(x, y):
        return -sv.Gaussian(model(x), torch.eye(2)).log_prob(y).mean()

    return Learner(model, loss, lr=lr, validate=validate and (lambda: loss(*validate)), **options)


X = line()[0]
NOISY = X + torch.randn(X.shape, generator=torch.Generator().manual_seed(1))
ENDINGS = {
    "plain": {},
    "average": {"average": 8},
    "best": {"validate": (X[:9], 0.3 * X[:9]), "patience": 20},
    "best average": {"validate": (X[:9], 0.3 * X[:9]), "patience": 20, "average": 4},
    "stopped": {"validate": (X[:9], 0.3 * X[:9]), "patience": 2, "plateau": Plateau(patience=0)},
}


def trained(each, *epochs):
    for count in epochs:
        train([each], Batches(X, NOISY, batch_size=16), count)
    return each


def assert_same(got, want):
    assert got.record == want.record
    torch.testing.assert_close(got.module.state_dict(), want.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"patience": 3}, {"average": 4}], ids=str)
def test_a_wrong_shape_in_validate_is_raised(options):
    wrong = gaussian_learner(validate=(X, torch.zeros(65, 3)), **options)
    with pytest.raises(ValueError, match="must have the mean's shape"):
        trained(wrong, 3)
    assert wrong.record.diverged is None


def test_validate_must_return_one_number():
    with pytest.raises(ValueError, match=r"one number, got shape \(3,\)"):
        train([learner(validate=lambda: torch.ones(3))], [line()], 2)


@pytest.mark.parametrize(
    ("target", "message"), [(torch.zeros(65, 3), "mean's shape"), (X / 0, "must be finite")]
)
def test_a_bad_batch_is_raised_at_any_step_and_the_weights_stay(target, message):
    got, want = (trained(gaussian_learner(), 2) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        train([got], [(X, X), (X, target)], 3)
    train([want], [(X, X)], 3)
    assert got.record.diverged is None
    assert all(map(torch.equal, got.module.parameters(), want.module.parameters()))


def test_an_error_that_does_not_repeat_is_raised():
    calls = iter(range(100))
    flaky = learner(validate=lambda: float("a typo" if next(calls) == 2 else 1))
    with pytest.raises(ValueError, match="a typo"):
        train([flaky], [line()], 5)


@pytest.mark.parametrize("validate", [None, (X, X)], ids=["in the loss", "in validate"])
def test_an_error_that_the_weights_cause_is_a_divergence(validate):
    broken = gaussian_learner(lr=1e30, validate=validate)
    train([broken], [(X, X)], 5)
    assert "mean must be finite" in broken.record.diverged


@pytest.mark.parametrize("ending", ENDINGS)
def test_learners_at_different_epochs_each_do_all_of_theirs(ending):
    learners = [trained(gaussian_learner(**ENDINGS[ending]), done) for done in (5, 0, 2, 8)]
    reported = []
    train(learners, Batches(X, NOISY, batch_size=16), 8, on_epoch=reported.append)
    alone = trained(gaussian_learner(**ENDINGS[ending]), 8)
    assert reported == list(range(1, len(alone.record.losses) + 1))
    for each in learners:
        assert_same(each, alone)


@pytest.mark.parametrize("calls", [(8, 8), (8, 3, 8, 8), (4, 8), range(9)], ids=str)
@pytest.mark.parametrize("ending", ENDINGS)
def test_repeated_and_split_calls_equal_one_call(ending, calls):
    split, whole = (trained(gaussian_learner(**ENDINGS[ending]), *each) for each in (calls, [8]))
    assert_same(split, whole)
    assert (len(whole.record.losses) < 8) == (ending == "stopped")


@pytest.mark.parametrize("done", [4, 8])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_state_saved_after_train_holds_the_result_and_resumes(ending, done):
    first, resumed, whole = (gaussian_learner(**ENDINGS[ending]) for _ in range(3))
    file = io.BytesIO()
    torch.save(trained(first, done).state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(resumed, first)
    assert_same(trained(resumed, 8), trained(whole, 8))


def test_weights_changed_between_calls_are_kept():
    changed = trained(gaussian_learner(lr=1e-3, average=1), 2)
    nn.init.constant_(changed.module[2].bias, 50.0)
    assert trained(changed, 2, 3).module[2].bias.tolist() == pytest.approx([50, 50], abs=0.1)


@pytest.mark.parametrize("where", ["loss", "validate", "on_epoch"])
def test_ctrl_c_leaves_the_modes_as_they_were(where):
    model = nn.Sequential(nn.Linear(2, 1), nn.Dropout(), nn.Dropout().eval())

    def reach(place, value=0.0):
        if place == where:
            raise KeyboardInterrupt
        return value

    stopped = Learner(
        model, lambda x, y: reach("loss", model(x).sum()), lr=1, validate=lambda: reach("validate")
    )
    with pytest.raises(KeyboardInterrupt):
        train([stopped], [line()], 2, on_epoch=lambda epoch: reach("on_epoch"))
    assert [module.training for module in model.modules()] == [True, True, True, False]


def test_a_learner_steps_the_optimiser_that_it_is_given():
    model = nn.Linear(2, 1)
    optimizer, start = torch.optim.SGD(model.parameters(), lr=0.5), model.bias.item()
    train([Learner(model, lambda x, y: model(x).mean(), optimizer=optimizer)], [line()], 2)
    assert model.bias.item() == pytest.approx(start - 1)
    for options in ({}, {"lr": 1}, {"weight_decay": 1}):
        with pytest.raises(TypeError, match="either lr"):
            Learner(model, sum, **options, optimizer=optimizer if options else None)


def test_an_exhausted_generator_is_named():
    with pytest.raises(RuntimeError, match="restarts"):
        train([learner()], iter([line()]), 2)


@pytest.mark.gpu
def test_cuda_graph_tracks_the_eager_run():
    options = {"device": "cuda", "lr": 1.0, "plateau": Plateau(patience=0)}
    eager, graphed = learner(**options), learner(cuda_graph=True, **options)
    train([eager, graphed], Batches(*line(70, "cuda"), batch_size=16), 10)
    assert graphed.record.losses == pytest.approx(eager.record.losses, rel=1e-3, abs=1e-6)


def test_a_learner_that_reads_a_diverged_one_stops_alone():
    x, y = torch.randn(2, 8, 2)
    mean, head, other = (nn.Linear(2, 2) for _ in range(3))

    def nll(x, y):
        return sv.diagonal_nll(mean(x).detach(), head(x).exp(), y)

    learners = [
        Learner(mean, lambda x, y: (mean(x) - y).sum() * torch.nan, lr=0.1),
        Learner(head, nll, lr=0.1),
        Learner(other, lambda x, y: (other(x) - y).square().mean(), lr=0.1),
    ]
    train([learners[1], learners[0], learners[2]], [(x, y)] * 2, 3)
    assert [each.record.diverged is None for each in learners] == [False, False, True]
    assert len(learners[2].record.losses) == 3


def test_constant_buffers_and_a_state_that_is_loaded_twice():
    module, batches = nn.Linear(2, 2), [torch.randn(2, 8, 2)]
    module.register_buffer("graph", torch.eye(2).to_sparse())
    module.register_buffer("ones", torch.ones(1).expand(3), persistent=False)
    learner = Learner(module, lambda x, y: (module(x) - y).square().mean(), lr=0.1, average=3)
    train([learner], batches, 1)
    state, weights = copy.deepcopy(learner.state_dict()), []
    for _ in range(2):
        learner.load_state_dict(state)
        train([learner], batches, 3)
        weights.append(module.weight.detach().clone())
    assert weights[0].equal(weights[1]) and len(state["record"]["losses"]) == 1
