"""What crosses from the device to the host, and runs on a GPU where there is one."""

import copy
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from matplotlib.figure import Figure
from second_device import SecondDevice
from small_problems import OPTIMIZERS, data, error, flat, network, step, train
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import osculate
from osculate.problems import tensors
from osculate.torch import BFGS, LBFGS, ConjugateGradient, HessianFree, LevenbergMarquardt
from osculate.torch.curvature import Curvature
from osculate.torch.replay import Replay

READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__index__"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Reads(TorchFunctionMode):
    """Notes the size of each tensor whose entries Python reads, for which a GPU would wait."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in READS and isinstance(args[0], Tensor):
            self.sizes.append(args[0].numel())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "most"),
    [(LBFGS, 6), (BFGS, 6), (ConjugateGradient, 16), (LevenbergMarquardt, 6), (HessianFree, 6)],
)
def test_an_iteration_reads_a_few_numbers(kind, most, monkeypatch):
    model, (x, y), products, calls = network(width=100), data(), [], []
    multiply = Curvature.multiply
    monkeypatch.setattr(Curvature, "multiply", lambda *a: products.append(1) or multiply(*a))
    optimizer = kind(model.parameters(), **({"history_size": 10} if kind is LBFGS else {}))
    before = error(model, x, y)
    with Reads() as reads:
        for _ in range(5):
            step(optimizer, lambda x: calls.append(1) or model(x), x, y)
    # An iteration of HessianFree is one of CG, and one of LevenbergMarquardt is a trial.
    iterations = len(products) or optimizer.state[model[0].weight].get("n_iter", len(calls))
    assert error(model, x, y) < before
    assert iterations <= len(reads.sizes) <= most * iterations
    assert max(reads.sizes) <= 40 < len(flat(model))


@pytest.mark.parametrize("method", ["lbfgs", "bfgs", "cg", "hessian-free", "trust-region"])
def test_minimize_reads_no_long_vector(method, monkeypatch):
    monkeypatch.setattr(tensors, "HOST_DEVICES", ())
    goal = torch.linspace(-1, 1, 200, dtype=torch.float64)
    with Reads() as reads:
        result = osculate.minimize(lambda x: (x - goal).cosh().sum(), 0 * goal, method=method)
    assert result.success
    torch.testing.assert_close(result.x, goal, atol=1e-5, rtol=0)
    assert max(reads.sizes) < 200


@needs_cuda
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_cuda_takes_the_steps_of_the_cpu(kind):
    errors = []
    for device in ("cpu", "cuda"):
        model, (x, y) = network().to(device), (part.to(device) for part in data())
        errors.append(train(kind(model.parameters()), model, x, y, 1))
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


@needs_cuda
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_state_moves_from_the_cpu_to_cuda(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    before, state = train(optimizer, model, x, y, 1), optimizer.state_dict()
    optimizer = kind(model.cuda().parameters())
    optimizer.load_state_dict(state)
    step(optimizer, model, x.cuda(), y.cuda())
    assert error(model, x.cuda(), y.cuda()) < before


@needs_cuda
@pytest.mark.parametrize("solve", [osculate.minimize, osculate.least_squares])
def test_the_front_doors_answer_on_cuda(solve):
    result = solve(lambda x: (x - 2).cosh().sum(), torch.zeros(1, device="cuda"))
    torch.testing.assert_close(result.x, torch.full((1,), 2.0, device="cuda"), atol=1e-2, rtol=0)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("count", [20, 200])  # Fewer residuals than weights, and more.
def test_levenberg_marquardt_factors_on_a_device_as_on_the_host(count, device, monkeypatch):
    for name in ("is_autocast_enabled", "set_autocast_enabled"):  # `meta` has no autocast.
        monkeypatch.setattr(torch, name, lambda *arguments: False)
    errors = []
    for place in ("cpu", device):
        with SecondDevice() if place == "meta" else nullcontext():
            model = network()
            for layer in model:
                move_parameters(layer, place)
            x, y = (part.to(place) for part in data(count))
            errors.append(train(LevenbergMarquardt(model.parameters()), model, x, y, 3))
    assert errors[1] == pytest.approx(errors[0], rel=1e-4)


def move_parameters(layer, device):
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(parameter.detach().to(device)))


def split_over(device, model):
    """Move all but a network's first layer, and return the function that crosses over to them."""
    for layer in model[1:]:
        move_parameters(layer, device)
    return lambda x: model[1:](model[0](x).to(device))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("count", [6, 60])
@pytest.mark.parametrize("kind", [LBFGS, LevenbergMarquardt, HessianFree])
def test_a_model_on_two_devices_takes_the_steps_of_one(kind, count, device):
    (x, y), found = data(count), []
    for second in ("cpu", device):
        torch.manual_seed(0)
        model = network(nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8))
        with SecondDevice() if second == "meta" else nullcontext():
            forward, targets = split_over(second, model), y.to(second)
            optimizer = kind(model.parameters(), **({"max_iter": 3} if kind is LBFGS else {}))
            for _ in range(2):
                step(optimizer, forward, x, targets)
            found.append(torch.cat([p.detach().cpu().flatten() for p in model.parameters()]))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", [LevenbergMarquardt, partial(HessianFree, loss="residuals")])
def test_blocks_of_residuals_on_different_devices(kind):
    with SecondDevice():
        near = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        far = near.detach().to("meta").requires_grad_()
        optimizer = kind([near, far])
        for _ in range(25):
            optimizer.step(lambda: (far - near.to("meta") - 1, near - 2))
        assert [*near.tolist(), *far.cpu().tolist()] == pytest.approx([2, 2, 3, 3])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("kind", [LBFGS, LevenbergMarquardt, HessianFree])
def test_recurrent_dropout_is_replayed(kind, device):
    torch.manual_seed(0)
    layer, x = nn.LSTM(2, 3, 2, dropout=0.5).to(device), torch.randn(4, 9, 2, device=device)
    twin, seen = copy.deepcopy(layer), []

    def model(x):
        seen.append(twin(x)[0].detach())  # Its weights stay as they are.
        return layer(x)[0][-1]

    optimizer = kind(layer.parameters(), **({"max_iter": 2} if kind is LBFGS else {}))
    step(optimizer, model, x, x[0, :, :1].expand(-1, 3))
    assert len(seen) > 1
    assert all(torch.equal(outputs, seen[0]) for outputs in seen)
    step(optimizer, model, x, x[0, :, :1].expand(-1, 3))
    assert not torch.equal(seen[-1], seen[0])


def test_a_devices_generator_is_set_before_every_call(monkeypatch):
    """Setting it reseeds cuDNN's dropout, so a first call without that would differ."""
    events, devices = [], [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: device.index)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: events.append(state))
    replay = Replay(lambda: events.append("call"), [SimpleNamespace(device=d) for d in devices])
    replay(), replay()
    assert events == [*events[:2], "call"] * 2
    assert set(events[:2]) == {0, 1}


def test_every_gpus_generator_is_replayed(monkeypatch):
    """A frozen part of the model, which the optimizer never sees, may draw on any of them."""
    restored = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: device.index)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append(state))
    Replay(list, [torch.zeros(1)])()
    assert sorted(restored) == [0, 1, 2]


def test_tensors_on_a_device_serve_as_bounds_and_first_matrix_and_in_a_check():
    goal = torch.linspace(-1, 2, 12, dtype=torch.float64).view(3, 4)
    with SecondDevice():
        image = goal.to("meta")
        loss, start = lambda x: (x - image.view(x.shape)).square().sum(), 0 * image + 0.5
        for bounds in [(0, 1), (0 * image, 0 * image + 1)]:
            found = osculate.minimize(loss, start, bounds=bounds).x
            torch.testing.assert_close(found.cpu(), goal.clip(0, 1))
        options = {"hess_inv0": torch.eye(12).double().to("meta") / 2}
        assert osculate.minimize(loss, start.flatten(), method="bfgs", options=options).nit == 1
        slope = lambda x: 2 * (x - image.flatten())
        assert "All 12" in str(osculate.check_derivatives(loss, start.flatten(), jac=slope))


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_fit_takes_data_that_are_on_a_device(device):
    with SecondDevice() if device == "meta" else nullcontext():
        t = torch.linspace(0, 3, 50, dtype=torch.float64).to(device)
        y, sigma = 2 * (-t / 0.7).exp(), 0 * t + 0.1
        fit = osculate.curve_fit(lambda t, a, tau: a * (-t / tau).exp(), t, y, sigma=sigma)
        assert fit.x == pytest.approx([2, 0.7])
        assert fit.predict(t[:1]).value == pytest.approx([2])
        assert fit.predict([0.0]).value == pytest.approx([2])
        axes = Figure().subplots()
        fit.plot(axes)
        assert axes.dataLim.intervalx == pytest.approx([0, 3])
