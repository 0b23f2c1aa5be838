"""Random array programs, with views, changes in place and branches, against torch's autograd."""

import numpy as np
import pytest
import scipy.sparse

from osculate.tape.function import TracedFunction
from osculate.tape.trace import Call

torch = pytest.importorskip("torch")

# Among them: few numbers; a short axis beside a long one; runs; more than one block.
SHAPES = [(2, 3), (4, 3), (3, 50), (70, 2), (17, 18)]


def program(seed, shape, xp):
    """Return the same program for NumPy or torch. Every array in its pool has the one shape."""
    rows, columns = shape
    # torch cannot differentiate an operation whose operand or result is changed later.
    own = (lambda a: a.copy()) if xp is np else torch.clone

    def function(x):
        random = np.random.default_rng(seed)
        constant = lambda *size: xp.asarray(random.normal(size=size))
        pool = [own(x[random.integers(len(x), size=shape)]) for _ in range(2)]
        pool.append(xp.zeros(shape, dtype=xp.float64))
        keep = lambda array: pool.append(own(array))
        for _ in range(random.integers(3, 14)):
            first, second = (pool[k] for k in random.integers(len(pool), size=2))
            a, b, i, j = own(first), own(second), random.integers(rows), random.integers(columns)
            match random.integers(16):
                case 0:
                    keep(xp.sin(a * b + constant(*shape)))
                case 1:
                    keep(a / (2 + xp.cos(b[i])) - xp.tanh(b[:, j : j + 1]))
                case 2:
                    keep(xp.sin(a.sum(0)) * b + a.mean(1)[:, None])
                case 3:
                    keep(xp.where(a > b + 0.01, a * a, xp.sqrt(1 + b * b)))
                case 4:
                    keep(xp.tanh(a @ constant(columns, columns)))
                case 5:
                    keep(xp.sin(a @ (b.T @ a) / rows))
                case 6:
                    keep(xp.roll(a, 1, 0) * xp.concatenate([b[:, j:], a[:, :j]], 1))
                case 7:
                    keep(xp.cos(xp.cumsum(a, 1)))
                case 8:
                    pool += [first[:]]  # A view.
                case 9:
                    first += xp.sin(b) * x[random.integers(len(x))]
                case 10:
                    first.T[j] = xp.cos(b[:, 0])
                case 11:
                    first.reshape(-1)[1::2] *= xp.sin(b.reshape(-1)[::2])
                case 12:
                    first[i, j] = x[0] * b[0, 0]
                case 13:
                    mask = b > 0.1
                    first[mask] = xp.log(b[mask])
                case 14:
                    keep(xp.exp(-a * a) if a[i, j] > 0.05 else 0.5 * b - a)
                case 15:
                    keep(xp.sin(a.T.reshape(shape) + b[random.permutation(rows)]))
        return xp.concatenate([pool[-1].reshape(-1)[:40], pool[0][0], pool[1].sum().reshape(1)])

    return function


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program(seed):
    random, shape = np.random.default_rng([seed, 1]), SHAPES[seed % len(SHAPES)]
    size = (5, 40)[seed % 2]
    ours, theirs = program(seed, shape, np), program(seed, shape, torch)
    start = random.normal(size=size)
    tapes = [TracedFunction(Call(ours), start, scalars, 2) for scalars in (False, True)]
    for x in (start, random.normal(size=size)):  # The second may take other branches.
        weights, vector = random.normal(size=len(ours(x))), random.normal(size=size)
        weighted = lambda y, w=torch.tensor(weights): theirs(y) @ w  # noqa: B008
        jacobian = torch.autograd.functional.jacobian(theirs, torch.tensor(x), vectorize=True)
        hessian = torch.autograd.functional.hessian(weighted, torch.tensor(x), vectorize=True)
        jacobian, hessian = jacobian.numpy(), hessian.numpy()
        for tape in tapes:
            assert tape.obstacle is None
            for found, expected in [
                (tape.values(x), ours(x)),
                (tape.gradient(x, weights), weights @ jacobian),
                (tape.jacobian_product(x, vector), jacobian @ vector),
                (tape.hessian_product(x, weights, vector), hessian @ vector),
                (tape.jacobian(x), jacobian),
                (tape.jacobian(x, by_columns=True), jacobian),
                (tape.hessian(x, weights), hessian),
            ]:
                found = found.toarray() if scipy.sparse.issparse(found) else found
                np.testing.assert_allclose(found, expected, 0, 1e-9 * max(abs(expected).max(), 1))


@pytest.mark.parametrize("seed", range(20))
def test_patterns_hold_just_the_entries_that_can_be_other_than_zero(seed):
    size, random = 150, np.random.default_rng(seed)
    first, second = random.integers(size, size=(2, 200))
    shift, start = int(random.integers(1, size)), random.uniform(1, 2, size)

    def function(x, xp):
        pairs = xp.exp(x[first] * x[second] / 4)
        grid = (x * xp.roll(x, shift)).reshape(10, 15)
        stencil = xp.exp((grid[1:, :-1] + 2 * grid[:-1, 1:]) / 9).reshape(-1)
        return xp.concatenate([pairs[:100] * pairs[100:], stencil, grid.sum(1), 3 * x[:5]])

    tape = TracedFunction(Call(function, (np,)), start, False, 2)
    theirs, at = lambda y: function(y, torch), torch.tensor(start)
    jacobian = torch.autograd.functional.jacobian(theirs, at, vectorize=True).numpy()
    hessian = torch.autograd.functional.hessian(lambda y: theirs(y).sum(), at, vectorize=True)
    found = tape.jacobian(start), tape.hessian(start, np.ones(len(jacobian)))
    for matrix, expected in zip(found, (jacobian, hessian.numpy()), strict=True):
        assert matrix.nnz == np.count_nonzero(expected)
        np.testing.assert_allclose(matrix.toarray(), expected, rtol=1e-12)
