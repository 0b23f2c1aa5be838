"""Solutions as part of autograd's graph, and tensors in every argument."""

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint

from osculate import check_derivatives, least_squares, minimize, root
from osculate.api.conditions import ROBUST
from osculate.problems.losses import KINDS

tensor = lambda values: torch.tensor(values, dtype=torch.float64)
TIMES, START = torch.linspace(0, 2, 6, dtype=torch.float64), tensor([1.0, 1.0])
DATA = tensor([3.0, 0.5, 2.0, 0.1, 1.5, 0.2])
misfit = lambda p, a: p[0] * torch.exp(-p[1] * TIMES) - a[0] * DATA + a[1]
distance = lambda x, a: (x - a).square().sum()


def on_circle(a):
    circles = [{"type": "eq", "fun": lambda x, k=k: k * (x @ x - a[1])} for k in (1, 2)]
    return minimize(distance, START, (a,), constraints=[*circles, LinearConstraint([1, 1], -9)]).x


SOLVES = {
    "redundant constraints": on_circle,
    "multipliers": lambda a: (
        minimize(distance, START, (a,), constraints=LinearConstraint([1, 2], 0, 1)).multipliers
    ),
    "bounds": lambda a: (
        minimize(
            lambda x: (x[0] - 9) ** 2 + (x[1] - x[0]) ** 4 + x[1] ** 2,
            START,
            bounds=[(None, a[0]), (-a[1], None)],
            method="newton",
        ).x
    ),
    "l1": lambda a: minimize(distance, START, (a,), l1=a[1] * tensor([1.0, 9]), method="newton").x,
    "robust fit": lambda a: least_squares(misfit, START, args=(a,), loss="cauchy", f_scale=2).x,
    "residuals": lambda a: (
        least_squares(misfit, START, args=(a,), constraints=LinearConstraint([1, 1], 0, 2)).fun
    ),
    "root": lambda a: root(lambda p: p["u"] ** 3 + a[1] * p["u"].cumsum(0) - a, {"u": START}).x[
        "u"
    ],
    "aux": lambda a: (
        minimize(lambda x: (distance(x, a), x * a), START, has_aux=True, method="newton").aux
    ),
}


@pytest.mark.parametrize("name", SOLVES)
def test_derivative_agrees_with_differences(name):
    a = tensor([2.0, 0.7]).requires_grad_()
    assert torch.autograd.gradcheck(SOLVES[name], a, eps=1e-4, atol=1e-4, nondet_tol=1e-9)


@pytest.mark.parametrize("door", [minimize, root])
def test_many_variables_need_no_matrix(door):
    weight, goal = tensor(3.0).requires_grad_(), torch.linspace(1, 2, 3000, dtype=torch.float64)
    slope = lambda x: x - goal + weight * x
    value = lambda x: distance(x, goal) + weight * x.square().sum()
    door(slope if door is root else value, torch.zeros_like(goal)).x.sum().backward()
    assert weight.grad.item() == pytest.approx(-4500 / 16, rel=1e-5)


def test_what_has_no_derivative_raises():
    a = tensor([2.0, 0.7]).requires_grad_()
    with pytest.raises(RuntimeError, match="no derivative"):
        minimize(lambda x: (x - a).pow(4).sum(), START, maxiter=1).x.sum().backward()
    (first,) = torch.autograd.grad(on_circle(a).sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated once"):
        first.sum().backward()


def test_more_equations_than_variables():
    a = tensor(2.0).requires_grad_()
    fun = lambda x: torch.stack([1e9 * (x.sum() - 1), x[0] - a**2, 2 * (x[0] - a**2)])
    root(fun, START).x[1].backward()
    assert a.grad.item() == pytest.approx(-4)


@pytest.mark.parametrize("fun", [lambda x, a: x[:1] + 100 * x[1:] - a, lambda x, a: (x - a) ** 3])
def test_singular_conditions_raise(fun):
    result = root(fun, START, (tensor(1.0).requires_grad_(),))
    with pytest.raises(RuntimeError, match="singular"):
        result.x[0].backward()


def test_constraints_in_single_precision():
    circle = {"type": "eq", "fun": lambda x: x @ x - 1}
    result = minimize(lambda x: 3 * x[0] + 4 * x[1], torch.tensor([1.0, 0.5]), constraints=circle)
    assert result.success
    assert result.x.dtype == torch.float32
    assert result.x.tolist() == pytest.approx([-0.6, -0.8], abs=1e-3)


class Remote(torch.Tensor):
    """Like a tensor on a GPU, it gives NumPy its numbers only by way of `cpu`."""

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert a device's tensor to numpy")

    numpy = __array__

    def cpu(self):
        return self.as_subclass(torch.Tensor)


remote = lambda values: tensor(values).as_subclass(Remote)


@pytest.mark.parametrize(
    "bounds",
    [(0, 1), (remote(0.0), remote(1.0)), (remote(np.zeros((2, 3))), 1), [(remote(0.0), 1)] * 6],
)
def test_bounds_for_an_image(bounds):
    image = tensor([[-1, 0.5, 2], [0.25, 3, -2]])
    result = minimize(distance, torch.full_like(image, 0.5), (image,), bounds=bounds)
    assert torch.allclose(result.x, image.clamp(0, 1), atol=1e-6)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.is_robust], ids=lambda k: k.name)
def test_each_robust_loss_has_its_differentiable_form(kind):
    squares = np.array([0.0, 0.3, 1.0, 7.0])
    assert ROBUST[kind.name](np, squares) == pytest.approx([kind.rho(z)[0] for z in squares])


def test_device_tensors_as_a_first_inverse_and_in_a_check():
    result = minimize(distance, START, (3,), method="bfgs", hess_inv0=remote(np.eye(2) / 2))
    assert result.x.tolist() == pytest.approx([3, 3])
    fun = lambda x: x.square().sum().as_subclass(Remote)
    assert check_derivatives(fun, remote([1.0, 2]), lambda x: (2 * x).as_subclass(Remote))
    check = check_derivatives(fun, remote([1.0, 2]), lambda x: x * tensor([2, 3]), bounds=(0, 9))
    assert [one.index for one in check.wrong] == [(1,)]
    assert check_derivatives(fun, torch.tensor([1.0, 2]), lambda x: 2 * x)
