"""`LBFGS`, `BFGS` and `ConjugateGradient` in the place of `torch.optim.LBFGS`."""

import inspect
from functools import partial
from statistics import geometric_mean, median

import pytest
import torch
from small_problems import LINE_SEARCH, backward, data, error, flat, network, step, train

from osculate.torch import BFGS, LBFGS, ConjugateGradient

each = pytest.mark.parametrize("kind", LINE_SEARCH)


def test_the_arguments_are_torchs_in_its_order():
    theirs = list(inspect.signature(torch.optim.LBFGS).parameters)
    assert list(inspect.signature(LBFGS).parameters)[: len(theirs)] == theirs


@each
@pytest.mark.parametrize(
    ("settings", "iterations"),
    [
        ({"lr": 0.1, "max_iter": 7, "history_size": 3, "line_search_fn": "strong_wolfe"}, 7),
        ({"lr": torch.tensor(1.0), "tolerance_grad": -1, "tolerance_change": 0}, 20),
        ({"max_eval": 2}, 1),
        ({"tolerance_grad": 1e3}, 0),
        ({"tolerance_change": 1e3}, 1),
    ],
)
def test_torchs_settings_limit_a_step(kind, settings, iterations):
    model, (x, y) = network(), data()
    optimizer, before = kind(model.parameters(), **settings), error(model, x, y)
    assert (train(optimizer, model, x, y, 1) < before) == (iterations > 0)
    counts = optimizer.state_dict()["state"][0]
    assert counts["n_iter"] == iterations < counts["func_evals"]


def error_after(evaluations, build, seed, deep=False):
    torch.manual_seed(seed)
    middle = [torch.nn.Tanh(), torch.nn.Linear(16, 16)] if deep else []
    model, (x, y) = network(*middle, width=16, seed=seed), data(200)
    optimizer = build(model.parameters())
    closure = backward(lambda: (model.zero_grad(), (model(x) - y).square().mean())[1])
    while optimizer.state[model[0].weight].get("func_evals", 0) < evaluations:
        optimizer.step(closure)
    return error(model, x, y)


@pytest.mark.parametrize("kind", [LBFGS, BFGS])
def test_gets_further_than_torch_on_as_many_evaluations(kind):
    tight = {"line_search_fn": "strong_wolfe", "tolerance_grad": 0, "tolerance_change": 0}
    theirs = partial(torch.optim.LBFGS, **tight)
    ratios = [error_after(400, theirs, seed) / error_after(400, kind, seed) for seed in range(3)]
    assert geometric_mean(ratios) > 1.5


@pytest.mark.parametrize(
    ("kind", "name", "off", "calls"),
    [
        (LBFGS, "osculate.torch.step_scaling.FULL_STEP_PAIRS", 10**9, 1000),
        (ConjugateGradient, "osculate.torch.conjugate.PERIOD", 10**9, 300),
    ],
)
def test_a_rule_for_networks_pays(kind, name, off, calls, monkeypatch):
    def errors():
        return geometric_mean(error_after(calls, kind, seed, deep=True) for seed in range(2))

    with_rule = errors()
    monkeypatch.setattr(name, off)
    assert 5 * with_rule < errors()


@each
def test_a_steep_float32_loss_does_not_blow_up(kind):
    rates, weight = torch.tensor([90.0, 2.0, 500.0]), torch.full((3,), -5.0, requires_grad=True)
    optimizer = kind([weight])
    for _ in range(10):
        optimizer.step(backward(lambda: (weight.exp() - rates * weight).sum()))
    torch.testing.assert_close(weight.detach(), rates.log(), atol=1e-2, rtol=0)


@each
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounds_hold_at_every_call_and_differ_by_group(kind, dtype):
    first, second = (torch.zeros(3, dtype=dtype, requires_grad=True) for _ in range(2))
    goal = torch.tensor([-1.0, 0.2, 1.0], dtype=dtype)
    groups = [{"params": first}, {"params": second, "bounds": (None, torch.tensor([0, 0, 0.5]))}]
    optimizer = kind(groups, bounds=(0.1, 0.3))

    def loss():
        assert 0.1 <= first.min().item() <= first.max().item() <= 0.3
        return (first - goal).square().sum() + 30 * (second - goal).square().sum()

    for _ in range(3):
        optimizer.step(backward(loss))
    expected = torch.tensor([0.1, 0.2, 0.3, -1, 0, 0.5], dtype=dtype)
    torch.testing.assert_close(torch.cat((first, second)).detach(), expected, atol=1e-3, rtol=0)


@each
def test_a_bounded_fit_meets_the_optimality_conditions(kind):
    torch.manual_seed(0)
    matrix, target = torch.randn(40, 25).double().cumsum(1), torch.randn(40).double()
    weight = torch.ones(25, dtype=torch.float64, requires_grad=True)
    optimizer = kind([weight], bounds=(-0.05, None), max_iter=1000)
    optimizer.step(backward(lambda: (matrix @ weight - target).square().sum()))
    held = weight == -0.05
    assert held.any()
    assert weight.grad[held].min() > 0
    assert weight.grad[~held].abs().max() < 1e-5


@each
def test_a_new_batch_gets_a_fresh_value_and_gradient(kind):
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = kind([weight], max_iter=20)
    for goal in (1.0, -3.0, 1e4):
        before = (weight.detach() - goal).square().sum()
        loss = optimizer.step(backward(lambda goal=goal: (weight - goal).square().sum()))
        assert loss == before
        assert weight.tolist() == pytest.approx([goal, goal])


@pytest.mark.parametrize("formula", ["polak-ribiere", "fletcher-reeves"])
def test_the_other_conjugate_formulas(formula):
    model = network()
    assert train(ConjugateGradient(model.parameters(), formula=formula), model, *data(), 12) < 2e-3


def test_complex_and_sparse_gradients_and_a_plain_number():
    torch.manual_seed(0)
    table = torch.nn.Embedding(4, 1, sparse=True)
    z = torch.zeros(2, dtype=torch.complex64, requires_grad=True)
    closure = backward(
        lambda: (z - 2j).abs().square().sum() + (table(torch.tensor([1, 3])) - 5).square().sum()
    )
    LBFGS([z, table.weight]).step(lambda: closure().item())
    torch.testing.assert_close(z.detach(), torch.full_like(z, 2j))
    assert table.weight[1::2, 0].tolist() == pytest.approx([5, 5])


def test_a_scheduler_works_and_a_rate_of_zero_holds_a_group():
    model = network()
    optimizer, before = LBFGS(model.parameters()), flat(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, float)
    step(optimizer, model, *data())
    assert torch.equal(flat(model), before)
    scheduler.step()
    assert train(optimizer, model, *data(), 2) < 1e-2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "`lr` must be"),
        ({"max_iter": 2.5}, "whole number"),
        ({"history_size": 0}, "history_size"),
        ({"line_search_fn": "armijo"}, "line_search_fn"),
        ({"bounds": (1, 0)}, "no room"),
        ({"bounds": 3}, "must be a pair"),
        ({"bounds": (torch.zeros(5), None)}, "do not fit"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        LBFGS(network().parameters(), **settings)


def test_bad_closures_are_named():
    weight = torch.ones(2, requires_grad=True)
    for closure, message in [
        (lambda: weight.sum(), "must call `loss.backward"),
        (lambda: (weight.sum().backward(), weight)[1], "one number"),
        (lambda: weight.sum().backward(), "must return the loss"),
        (backward(lambda: weight.sum()), "no minimum"),
    ]:
        with pytest.raises(ValueError, match=message):
            LBFGS([weight]).step(closure)
        assert weight.isfinite().all()


def test_bfgs_refuses_a_matrix_that_cannot_fit():
    weight = torch.ones(2_000_000, requires_grad=True)
    with pytest.raises(MemoryError, match="Use LBFGS"):
        BFGS([weight]).step(backward(lambda: weight.square().sum()))


def on_changing_batches(build, seed=0, offset=0, shrink=1):
    """Return the cross-entropy on all the data after 40 steps, and the calls."""
    model, x, calls = network(width=16, outputs=2, seed=seed), torch.randn(2000, 2).double(), []
    y = (x.prod(1) + 0.2 * torch.randn(2000) > 0).long()
    optimizer = build(model.parameters())
    for rows in torch.randperm(2000).split(50):

        def loss(rows=rows):
            calls.append(1)
            model.zero_grad()
            return torch.nn.functional.cross_entropy(model(x[rows]), y[rows]) + offset

        optimizer.step(backward(loss))
        model[0].bias.data *= shrink
    return torch.nn.functional.cross_entropy(model(x), y).item(), len(calls)


@each
@pytest.mark.parametrize("change", [{}, {"offset": -1}, {"shrink": 0.999}])
def test_on_changing_batches_it_learns_in_a_few_calls_a_step(kind, change):
    losses, calls = zip(*(on_changing_batches(kind, s, **change) for s in range(3)), strict=True)
    assert median(losses) < 0.6  # Chance is 0.69.
    assert max(calls) < 40 * 10  # Torch's L-BFGS takes over 20 a step.


def test_a_first_step_that_overfitted_is_taken_back():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(10, 1), torch.randn(500, 10), torch.randn(500, 1)
    optimizer, first = LBFGS(model.parameters()), error(model, x, y)
    step(optimizer, model, x[:11], y[:11])
    assert error(model, x, y) > 2 * first
    step(optimizer, model, x[11:], y[11:])
    assert error(model, x, y) < first


@each
@pytest.mark.parametrize(("max_iter", "full"), [(None, False), (20, True)])
def test_a_step_on_a_new_batch_is_short_unless_its_length_is_given(kind, max_iter, full):
    model, (x, y) = network(), data()
    optimizer, counts = kind(model.parameters(), max_iter=max_iter), []
    for targets in (y, y, y - 1, y - 1):
        step(optimizer, model, x, targets)
        counts.append(optimizer.status.iterations == 20)
    assert counts == [True, True, full, True]


def test_parameters_that_the_caller_moved_are_not_taken_for_a_new_batch():
    model, (x, y) = network(), data()
    optimizer = LBFGS(model.parameters())
    step(optimizer, model, x, y)
    model[2].bias.data += 1
    step(optimizer, model, x, y)
    assert optimizer.status.iterations == 20


def test_changed_bounds_take_effect():
    weight, upper = torch.zeros(2, requires_grad=True), torch.ones(2)
    optimizer, closure = LBFGS([weight], max_iter=5), backward(lambda: (weight - 9).square().sum())
    for bounds, expected in [((0.0, 1.0), 1), ((0.0, 2.0), 2), ((0, upper), 3), ((0, upper), 4)]:
        optimizer.param_groups[0]["bounds"] = bounds
        upper.fill_(expected)
        optimizer.step(closure)
        assert weight.tolist() == [expected] * 2
