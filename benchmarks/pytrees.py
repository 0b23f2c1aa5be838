"""`minimize` and `least_squares` on JAX functions"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optimistix

import osculate
from benchmarks.fitting import START, as_low_as, noisy, ringing
from benchmarks.problems import Counts, Problem, Signal
from benchmarks.timing import Race, ladder

jax.config.update("jax_enable_x64", True)
SERIAL = itertools.count(1)


def unseen(fun: Any) -> Any:
    """Return `fun` with a factor of almost one, so that no library has compiled it before."""
    factor = 1 + 1e-15 * next(SERIAL)
    return lambda x, _=None: factor * fun(x)


def by_optimistix(kind: Any, fun: Any, start: Any, tolerance: float) -> Any:
    solver = kind(tolerance, tolerance)
    found = optimistix.minimise(fun, solver, start, max_steps=10_000, throw=False)
    return found.value.block_until_ready()


def by_optax(fun: Any, start: Any, tolerance: float) -> Any:
    solver, value = optax.lbfgs(), lambda x: fun(x, None)

    def step(carried: Any) -> Any:
        x, state = carried
        loss, gradient = optax.value_and_grad_from_state(value)(x, state=state)
        move, state = solver.update(gradient, state, x, value=loss, grad=gradient, value_fn=value)
        return x + move, state

    def goes_on(carried: Any) -> Any:
        count, gradient = (optax.tree.get(carried[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 10_000) & (abs(gradient).max() > 1e3 * tolerance))

    return jax.lax.while_loop(goes_on, step, (start, solver.init(start)))[0].block_until_ready()


def gradients(fun: Any, start: Any, count: int) -> Callable[[], Any]:
    """Return a run that only calls the compiled gradient, and waits for it, `count` times."""
    both = jax.jit(jax.value_and_grad(fun))
    return lambda: [both(start)[1].block_until_ready() for _ in range(count)]


def minimize_race(problem: Problem, repeated: bool) -> Race:
    start, data = jnp.asarray(problem.start), tuple(map(jnp.asarray, problem.data))
    same = lambda x, _=None: problem.value(x, jnp, data)
    new: Callable[[], Any] = (lambda: same) if repeated else partial(unseen, same)
    kinds = {"LBFGS": optimistix.LBFGS} | ({"BFGS": optimistix.BFGS} if len(start) < 1000 else {})
    peers = {
        f"Optimistix {name}": ladder(lambda tol, kind=kind: by_optimistix(kind, new(), start, tol))
        for name, kind in kinds.items()
    }
    if not repeated:
        peers["optax"] = ladder(lambda tolerance: by_optax(new(), start, tolerance))
    name = f"minimize, {'repeated' if repeated else 'first'} call: {problem.name}"
    ours = lambda: osculate.minimize(new(), start)
    return Race(
        name, lambda: ours().x, peers, problem.target(), gradients(same, start, ours().njev)
    )


def squares_race(points: int) -> Race:
    t, y, start = map(jnp.asarray, (*noisy(points), START))
    fun = lambda p, _=None: ringing(t, *p, xp=jnp) - y

    def peer(tolerance: float) -> Any:
        solver = optimistix.LevenbergMarquardt(tolerance, tolerance)
        return optimistix.least_squares(unseen(fun), solver, start).value.block_until_ready()

    ours = lambda: osculate.least_squares(unseen(fun), start).x
    target = as_low_as(ours, lambda x: float(fun(x) @ fun(x)))
    return Race(
        f"least_squares, first call: {points:,} × 5", ours, {"Optimistix": ladder(peer)}, target
    )


def races() -> Iterator[Race]:
    for problem in (Counts(8, 200), Counts(200, 2000), Signal(100_000)):
        yield minimize_race(problem, repeated=False)
        yield minimize_race(problem, repeated=True)
    yield squares_race(100)
    yield squares_race(100_000)
