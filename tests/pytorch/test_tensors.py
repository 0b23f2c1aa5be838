"""`minimize` and `least_squares` on tensors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds

import osculate
from osculate.api.assembly import METHODS
from osculate.problems import tensors

DTYPES = [torch.float32, torch.float64]


def valley(x):
    x = x.flatten()
    return (5 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    """Run a test twice: on NumPy's vectors, and as if the CPU were a GPU."""
    if request.param == "device":
        monkeypatch.setattr(tensors, "HOST_DEVICES", ())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_shape_and_dtype(place, method, dtype):
    start = torch.full((2, 2), 0.5, dtype=dtype)
    result = osculate.minimize(valley, start, method=method)
    assert result.success
    assert result.derivatives == "torch"
    assert (start == 0.5).all()
    torch.testing.assert_close(result.x, torch.ones_like(start), atol=2e-3, rtol=0)
    assert result.jac.shape == start.shape


@pytest.mark.parametrize("method", METHODS)
def test_no_rounding_crosses_a_bound(place, method):
    def inside(x):
        assert 0.1 <= x.min().item() <= x.max().item() <= 0.3
        return ((x - torch.tensor([-1.0, 0.2, 1.0])) ** 2).sum()

    result = osculate.minimize(inside, torch.zeros(3), method=method, bounds=Bounds(0.1, 0.3))
    assert result.success
    torch.testing.assert_close(result.x, torch.tensor([0.1, 0.2, 0.3]), atol=1e-3, rtol=0)


def test_a_dict_keeps_its_keys_and_dtypes_and_takes_bounds_by_key(place):
    start = {"w": torch.zeros(2, 3).T, "b": torch.tensor(0.0, dtype=torch.float64), "n": 1}
    seen = []

    def loss(p, goal):
        return ((p["w"] - goal) ** 2).sum() + (p["b"] - 5) ** 2 + (p["n"] + 2) ** 2

    goal = torch.arange(6.0).view(3, 2)
    result = osculate.minimize(loss, start, (goal,), bounds={"b": (None, 2)}, callback=seen.append)
    assert result.success
    expected = {"w": goal, "b": torch.tensor(2.0).double(), "n": torch.tensor(-2.0)}
    torch.testing.assert_close(result.x, expected, atol=5e-3, rtol=0)
    assert list(seen[0]) == ["w", "b", "n"]


def test_long_lbfgs_run_on_the_device_learns_the_units(place):
    units = torch.logspace(-2, 2, 40, dtype=torch.float64)
    result = osculate.minimize(lambda x: valley(x * units), torch.zeros_like(units), method="lbfgs")
    assert result.success
    torch.testing.assert_close(result.x * units, torch.ones_like(units), atol=1e-4, rtol=0)


def test_given_derivatives_are_used(place):
    result = osculate.minimize(
        lambda x: float(((x - 2) ** 2).sum()),
        torch.zeros(3),
        jac=lambda x: 2 * (x - 2),
        hessp=lambda x, v: 2 * v,
    )
    assert (result.success, result.derivatives, result.method) == (True, "given", "hessian-free")
    torch.testing.assert_close(result.x, torch.full((3,), 2.0))


def test_complex_variables_and_a_function_that_overwrites_them():
    def distance(z):
        z -= 1 + 2j
        return z.abs().square().sum()

    with torch.no_grad():
        result = osculate.minimize(distance, torch.zeros(2, dtype=torch.complex128))
    torch.testing.assert_close(result.x, torch.full_like(result.x, 1 + 2j))


@pytest.mark.parametrize(
    ("function", "start", "message"),
    [
        (lambda x: x.detach().sum(), torch.ones(2), "no path"),
        (lambda x: x.sum().item(), torch.ones(2), "one real number"),
        (lambda x: x, torch.ones(2), "one real number"),
        (valley, torch.tensor([1.0, np.nan]), "finite"),
        (valley, torch.ones(0), "empty"),
    ],
)
def test_bad_input_is_named(function, start, message):
    with pytest.raises(ValueError, match=message):
        osculate.minimize(function, start)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_least_squares_agrees_with_numpy(dtype, noise):
    t = np.linspace(0, 4, 40)
    y = 3 * np.exp(-t / 1.5) + 0.5 + noise * np.sin(40 * t)
    expected = osculate.least_squares(lambda p: p[0] * np.exp(-t / p[1]) + p[2] - y, [1, 1, 0])
    times, data = (torch.tensor(a, dtype=dtype).view(8, 5) for a in (t, y))
    start = {"shape": torch.ones(2, dtype=dtype), "level": torch.zeros((), dtype=dtype)}
    result = osculate.least_squares(
        lambda p: p["shape"][0] * torch.exp(-times / p["shape"][1]) + p["level"] - data, start
    )
    assert (result.success, result.derivatives) == (True, "torch")
    found = torch.cat([result.x["shape"], result.x["level"][None]])
    torch.testing.assert_close(found, torch.tensor(expected.x, dtype=dtype), rtol=1e-4, atol=0)
    assert (result.jac.shape, result.fun.dtype) == ((40, 3), dtype)
    assert result.nfev < 30


def test_least_squares_allows_for_residuals_that_are_coarser_than_x():
    t = torch.linspace(0, 4, 40)
    y = 3 * torch.exp(-t / 1.5) + 0.01 * torch.sin(40 * t)
    result = osculate.least_squares(
        lambda p: p[0] * torch.exp(-t / p[1]) - y, torch.ones(2).double()
    )
    assert result.success
    assert result.x.tolist() == pytest.approx([3, 1.5], abs=0.02)


def largest_residual_of_a_network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(1, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
    x = torch.linspace(-1, 1, 50)[:, None]
    residuals = lambda p: torch.func.functional_call(model, p, x) - torch.sin(2 * x)
    return osculate.least_squares(residuals, dict(model.named_parameters())).fun.abs().max().item()


def test_least_squares_claims_no_minimum_far_above_the_rounding_of_float32():
    """A few starts saturate the units, so the median counts."""
    assert np.median([largest_residual_of_a_network(seed) for seed in range(3)]) < 1e-4


def test_least_squares_takes_bounds_a_loss_and_a_callback():
    data, seen = torch.tensor([1.0, 1.1, 0.9, 50.0]), []
    result = osculate.least_squares(
        lambda x: (x[0] - data, x[1] - 3),
        torch.tensor([0.0, 0.1]),
        bounds=(-5, torch.tensor([5.0, 0.1])),
        loss="cauchy",
        callback=seen.append,
    )
    assert result.success
    torch.testing.assert_close(result.x, torch.tensor([1.0, 0.1]), atol=0.02, rtol=0)
    assert isinstance(seen[-1], torch.Tensor)


def test_import_needs_neither_library_and_names_the_missing_extra():
    script = (
        "import sys, osculate; assert not {'torch', 'jax'} & set(sys.modules); "
        "sys.modules['torch'] = None; import osculate.torch"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install torch" in run.stderr


def test_a_backward_pass_that_vmap_gets_wrong_gives_the_right_jacobian():
    generator = torch.Generator().manual_seed(0)
    points, anchors = (torch.rand(n, 2, generator=generator).double() for n in (3, 5))
    fun = lambda x: (torch.cdist(x, anchors) - torch.cdist(points, anchors)).flatten()
    result = osculate.least_squares(fun, points + 0.02)
    assert result.success
    expected = torch.autograd.functional.jacobian(fun, result.x).flatten(1)
    torch.testing.assert_close(result.jac, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", ["newton", "hessian-free"])
def test_an_operation_with_no_second_derivative_is_differenced(method):
    anchors = torch.tensor([[0.0, 0], [4, 0], [0, 4], [4, 4]]).double()
    start = torch.tensor([[1.0, 0.5]]).double()
    result = osculate.minimize(lambda x: torch.cdist(x, anchors).sum(), start, method=method)
    assert result.success
    np.testing.assert_allclose(result.x, 2, atol=1e-5)


def test_large_matrices_are_factored_on_torchs_threads(monkeypatch):
    monkeypatch.delattr(np.linalg, "cholesky")
    random = torch.Generator().manual_seed(0)
    design = torch.randn(400, 260, dtype=torch.float64, generator=random) / 30
    truth, start = torch.ones(260, dtype=torch.float64), torch.zeros(260, dtype=torch.float64)
    residuals = lambda x: torch.sinh(design @ (x - truth))
    torch.testing.assert_close(osculate.least_squares(residuals, start).x, truth)
    # It starts where the Hessian is indefinite, and so has no factor.
    wells = lambda x: (x**2 - 1).square().sum() + residuals(x).square().sum()
    torch.testing.assert_close(osculate.minimize(wells, start + 0.3, method="newton").x, truth)


def test_rounding_in_float32_does_not_keep_a_fit_going_round():
    """Few fits meet such a cycle, and rounding decides which."""
    for seed in range(200):
        random = np.random.default_rng(seed)
        design = torch.tensor(random.normal(size=(1000, 2)) + 1).float()
        y = torch.tensor(random.normal(size=1000)).float()
        residuals = lambda w, a=design, y=y: torch.exp(a @ w / 3) - 1 - y / 3
        result = osculate.least_squares(residuals, torch.full((2,), 0.1), max_nfev=35)
        assert result.success
        # At a minimum, no step of the linear model is left.
        left = torch.linalg.lstsq(result.jac.double(), result.fun.double()[:, None]).solution
        assert left.abs().max() < 1e-4


def test_an_intercept_of_zero_is_no_plateau_for_a_fit_in_float32():
    for seed in range(60):
        random = np.random.default_rng(seed)
        design = random.normal(size=(100, 5))
        design -= design.mean(axis=0)
        design[:, 0] = 1
        y = design @ random.normal(size=5) + random.normal(size=100)
        best = np.linalg.lstsq(design, y - y.mean(), rcond=None)[0]
        design, y = torch.tensor(design).float(), torch.tensor(y - y.mean()).float()
        result = osculate.least_squares(lambda x, a=design, y=y: a @ x - y, torch.zeros(5))
        assert result.success
        np.testing.assert_allclose(result.x, best, atol=1e-4)


@pytest.mark.parametrize("way", ["closure", "args", "bounds", "jac", "residuals"])
def test_a_solve_is_never_taken_for_a_constant(way):
    weight = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    twice, start = 2 * weight, torch.zeros(1, dtype=torch.float64)
    loss = lambda x, goal=twice: (x - goal).square().sum()
    limits = torch.stack([-twice, twice])[None]
    solve = {
        "closure": lambda: osculate.minimize(loss, start),
        "args": lambda: osculate.minimize(loss, start, (twice,)),
        "bounds": lambda: osculate.minimize(lambda x: loss(x, 5), start, bounds=limits),
        "jac": lambda: osculate.minimize(loss, start, jac=lambda x: 2 * (x - twice)),
        "residuals": lambda: osculate.least_squares(lambda x: x - twice, start),
    }[way]
    x = solve().x
    assert x.item() == pytest.approx(2)
    for source in (weight, twice):
        (slope,) = torch.autograd.grad(x.sum() + twice, source, retain_graph=True)
        assert slope.item() == pytest.approx(4 if source is weight else 2)
    assert weight.grad is None
    with torch.no_grad():
        assert not solve().x.requires_grad
    assert not osculate.minimize(lambda x: loss(x, 2), start.requires_grad_()).x.requires_grad


def test_a_band_in_single_precision_is_that_in_double():
    t = torch.linspace(500, 520, 60)
    line = lambda t, size, centre, width: 10 + size * (-(((t - centre) / width) ** 2)).exp()
    y = line(t, 3, 510, 2) + 0.05 * torch.randn(60, generator=torch.Generator().manual_seed(0))
    single, double = (
        osculate.curve_fit(line, x, y, [2.5, 510, 1.8]).predict(x).stderr for x in (t, t.double())
    )
    assert single == pytest.approx(double, abs=0.01 * double.max())
