"""Likelihoods, global fits, intervals and errors in x"""

from collections.abc import Callable, Iterator
from typing import Any

import iminuit
import lmfit
import numpy as np
import odrpack
from scipy.integrate import odeint

import osculate
from benchmarks.meter import METER
from benchmarks.timing import Race, ladder

ACCURACY = 1e-2  # In standard errors, for each estimate and each end of an interval.


def within(expected: Any, errors: Any) -> Callable[[Any], bool]:
    return lambda found: bool(np.all(abs(np.asarray(found) - expected) <= ACCURACY * errors))


@METER
def decay(t: Any, a: Any, tau: Any, c: Any) -> Any:
    return a * np.exp(-t / tau) + c


@METER
def cascade(t: Any, dose: Any, uptake: Any, clearance: Any) -> Any:
    """A drug in the blood, absorbed from the gut and cleared by an enzyme that saturates."""
    rates = lambda y, _: (-uptake * y[0], uptake * y[0] - clearance * y[1] / (1 + y[1]))
    return odeint(rates, (float(dose), 0.0), t)[:, 1]


def likelihood_race(events: int) -> Race:
    """A Gaussian peak on an exponential background, with every parameter's interval."""
    random = np.random.default_rng(0)
    masses = np.append(random.normal(3, 0.3, events // 5), random.exponential(2, 4 * events // 5))
    start = {"share": 0.3, "mass": 2.8, "width": 0.4, "slope": 1.5}
    bounds = {"share": (0, 1), "width": (0, None), "slope": (0, None)}

    @METER
    def nll(share: Any, mass: Any, width: Any, slope: Any) -> Any:
        peak = np.exp(-0.5 * ((masses - mass) / width) ** 2) / (width * np.sqrt(2 * np.pi))
        return -np.sum(np.log(share * peak + (1 - share) * np.exp(-masses / slope) / slope))

    def ours() -> Any:
        fit = osculate.fit_likelihood(nll, start, bounds)
        return np.transpose([(fit.params[name], *fit.interval(name)) for name in start])

    def by_minuit(tolerance: float) -> Any:
        peer = iminuit.Minuit(nll, **start)
        peer.errordef, peer.tol = peer.LIKELIHOOD, 1e3 * tolerance
        for name, limits in bounds.items():
            peer.limits[name] = limits
        peer.migrad().minos(cl=0.95)
        sides = [(0.0, one.lower, one.upper) for one in peer.merrors.values()]
        return np.transpose(sides) + peer.values

    errors = np.sqrt(osculate.fit_likelihood(nll, start, bounds).covariance.diagonal())
    name = f"fit_likelihood with 4 intervals: {events:,} events"
    return Race(name, ours, {"MIGRAD and MINOS": ladder(by_minuit)}, within(ours(), errors))


def global_race(count: int) -> Race:
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(count), random.integers(30, 70, count))
    t, sizes, levels = random.uniform(0, 8, len(group)), *random.uniform(1, 3, (2, count))
    y = decay(t, sizes[group], 2.0, levels[group]) + random.normal(0, 0.05, len(t))

    def ours() -> Any:
        fit = osculate.curve_fit(decay, t, y, [2, 1.5, 2], by=group, shared=["tau"])
        return np.array([fit.x, list(fit.stderr.values())])

    def by_lmfit(tolerance: float) -> Any:
        starts = {f"a{k}": 2 for k in range(count)} | {"tau": 1.5}
        starts |= {f"c{k}": 2 for k in range(count)}

        def residuals(parameters: Any) -> Any:  # One call for all groups, which is fastest.
            p = np.array(list(parameters.valuesdict().values()))
            return decay(t, p[group], p[count], p[count + 1 + group]) - y

        found = lmfit.minimize(residuals, lmfit.create_params(**starts), ftol=tolerance)
        return np.transpose([(one.value, one.stderr) for one in found.params.values()])

    best = ours()
    return Race(
        f"global fit: {count} groups", ours, {"lmfit": ladder(by_lmfit)}, within(best, best[1])
    )


def interval_race(name: str, model: Any, truth: dict[str, float]) -> Race:
    """The fits are made beforehand, so this times the intervals of all three parameters."""
    t = np.linspace(0, 10, 40)
    y = model(t, *truth.values()) + np.random.default_rng(0).normal(0, 0.05, len(t))
    fit = osculate.curve_fit(lambda t, *p: model(t, *p), t, y, truth)
    residuals = lambda parameters: model(t, *parameters.valuesdict().values()) - y
    peer = lmfit.Minimizer(residuals, lmfit.create_params(**truth))
    result = peer.minimize()

    def by_lmfit() -> Any:
        found = lmfit.conf_interval(peer, result, sigmas=[0.95])
        return np.transpose([(found[one][0][1], found[one][2][1]) for one in truth])

    ours = lambda: np.transpose([fit.interval(one) for one in truth])
    is_accurate = within(ours(), np.sqrt(fit.covariance.diagonal()))
    return Race(f"3 profile intervals: {name}", ours, {"lmfit": [by_lmfit]}, is_accurate)


def orthogonal_race(points: int) -> Race:
    random, true, start = np.random.default_rng(0), np.linspace(0, 5, points), [2.0, 1.0, 0.3]
    x = true + random.normal(0, 0.05, points)
    y = decay(true, 3, 1.5, 0.5) + random.normal(0, 0.03, points)

    def ours() -> Any:
        fit = osculate.curve_fit(decay, x, y, start, 0.03, sigma_x=0.05)
        return np.array([fit.x, np.sqrt(fit.covariance.diagonal())])

    def by_odrpack(tolerance: float) -> Any:
        given = {"weight_x": 0.05**-2, "weight_y": 0.03**-2, "sstol": tolerance}
        found = odrpack.odr_fit(lambda x, p: decay(x, *p), x, y, start, **given)
        return np.array([found.beta, found.sd_beta])

    best, peers = ours(), {"odrpack": ladder(by_odrpack)}
    return Race(f"errors in x: {points:,} points", ours, peers, within(best, best[1]))


def races() -> Iterator[Race]:
    for events in (1000, 100_000):
        yield likelihood_race(events)
    yield global_race(60)
    yield interval_race("traced", decay, {"a": 3.0, "tau": 2.0, "c": 0.5})
    yield interval_race("an ODE", cascade, {"dose": 4.0, "uptake": 1.2, "clearance": 0.8})
    for points in (500, 100_000):
        yield orthogonal_race(points)
