"""What crosses from the device to the host, and runs on a GPU where there is one."""

import pytest
import torch
from small_problems import OPTIMIZERS, data, error, flat, network, step, train
from torch import Tensor
from torch.overrides import TorchFunctionMode

import osculate
from osculate.problems import tensors
from osculate.torch import BFGS, LBFGS, ConjugateGradient, HessianFree, LevenbergMarquardt
from osculate.torch.curvature import Curvature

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
    [(LBFGS, 7), (BFGS, 9), (ConjugateGradient, 16), (LevenbergMarquardt, 6), (HessianFree, 6)],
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
