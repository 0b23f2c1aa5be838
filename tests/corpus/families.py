"""Random problems whose truth is known. Each family draws a `Problem` from a generator.

A solver may restart from anywhere, so the truth has to hold everywhere: either no point is a local
minimum, or every local minimum has the same cost. Where that is not plain, a family says why,
or has one nonlinear parameter or two, whose whole range was scanned.

In a family of `TRAPS` a solver may give up, but must not claim a wrong point. In one of `SOUND`
it must succeed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.stats
from scipy.special import digamma, expit, gammaln, log_ndtr, softmax

# A success may be above the least cost by this share of it, plus this share of the fall to it.
SHARE_OF_COST, SHARE_OF_FALL = 1e-5, 1e-9
# A complex step suffers no cancellation, so it can be far below the size of any variable.
COMPLEX_STEP = 1e-40


@dataclass(frozen=True)
class Problem:
    cost: Callable  # What `minimize` is given.
    gradient: Callable
    start: np.ndarray
    least: float | None  # The cost at every local minimum; None if there is none.
    residuals: Callable | None = None  # For a sum of squares. They are model(x, *p) - y.
    model: Callable | None = None
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    clean_cost: Callable | None = None  # Without the noise, if `cost` has any.
    noise_allowance: float = 0.0  # How much cost the noise or rounding may hide.

    @classmethod
    def from_residuals(cls, residuals, start, least, **others):
        def cost(p):
            return 0.5 * np.sum(residuals(p) ** 2)

        def gradient(p):
            moved = p + COMPLEX_STEP * 1j * np.eye(len(p))
            return np.array([residuals(one).imag for one in moved]) @ residuals(p) / COMPLEX_STEP

        start = np.array(start, float)
        zeros = np.zeros(len(residuals(start)))
        curve = {"model": lambda _, *p: residuals(np.hstack(p)), "x": zeros, "y": zeros}
        return cls(cost, gradient, start, least, residuals, **curve | others)

    @classmethod
    def from_model(cls, model, x, y, start, least, **others):
        residuals = lambda p: model(x, *p) - y
        return cls.from_residuals(residuals, start, least, model=model, x=x, y=y, **others)

    def is_minimum(self, p):
        if self.least is None:
            return False
        cost = self.clean_cost or self.cost
        allowed = SHARE_OF_COST * abs(self.least) + SHARE_OF_FALL * (cost(self.start) - self.least)
        return cost(p) <= self.least + allowed + self.noise_allowance


TRAPS, SOUND = {}, {}


def trap(family):
    TRAPS[family.__name__] = family
    return family


def sound(family):
    SOUND[family.__name__] = family
    return family


T = np.linspace(0.1, 4, 30)


def decay(t, a, rate):
    return a * np.exp(-rate * t)


def softplus(u):
    return np.where(u > 0, u + np.log1p(np.exp(-u)), np.log1p(np.exp(u)))


def positive_part(u):
    return np.where(u > 0, u, 0)


def log_uniform(random, low, high, size=None):
    return np.exp(random.uniform(np.log(low), np.log(high), size))


def linear_least(columns, y):
    design = np.column_stack(columns)
    return 0.5 * np.sum((design @ np.linalg.lstsq(design, y)[0] - y) ** 2)


def scalar_minimum(function, low, high):
    return scipy.optimize.minimize_scalar(function, bounds=(low, high), options={"xatol": 1e-10})


def separable_least(shape, y, low, high):
    """The least cost of amplitude * shape(k), for k between `low` and `high`."""
    return scalar_minimum(lambda k: linear_least([shape(k)], y), low, high).fun


def valley(random, floor, least, bend=lambda u: 0.0, begin=(-1, 1)):
    """A valley in 2 to 5 rotated variables (u, v), with residuals floor(u) and v - bend(u).

    (u, v - bend(u)) are coordinates too, so the minima are those of floor(u)².
    """
    size = random.integers(2, 6)
    turn = np.linalg.qr(random.normal(size=(size, size)))[0]
    centre, walls = random.normal(size=size), log_uniform(random, 0.5, 5, size - 1)

    def residuals(p):
        u, v = turn[0] @ (p - centre), turn[1:] @ (p - centre)
        return np.hstack([floor(u), walls * (v - bend(u))])

    start = centre + np.append(random.uniform(*begin), random.normal(size=size - 1)) @ turn
    return Problem.from_residuals(residuals, start, least)


def parabola(random):
    curvature = random.uniform(0.05, 0.5)
    return lambda u: curvature * u**2


def meander(random):
    swing = random.uniform(0.3, 1.5)
    return lambda u: swing * np.sin(u)


# Minima at infinity. Each floor is positive, and falls for ever.


@trap
def straight_fading_valley(random):
    return valley(random, lambda u: softplus(-u), None)


@trap
def straight_raised_valley(random):
    height = log_uniform(random, 0.1, 10)
    return valley(random, lambda u: height + softplus(-u), None)


@trap
def straight_slow_valley(random):
    height = random.uniform(2, 4)
    return valley(random, lambda u: height - np.arctan(u), None)


@trap
def parabolic_fading_valley(random):
    return valley(random, lambda u: softplus(-u), None, parabola(random))


@trap
def parabolic_raised_valley(random):
    height = log_uniform(random, 0.1, 10)
    return valley(random, lambda u: height + softplus(-u), None, parabola(random))


@trap
def meandering_raised_valley(random):
    height = random.uniform(1.1, 3)
    return valley(random, lambda u: height - np.tanh(u / 2), None, meander(random))


@trap
def hyperbolic_valley(random):
    """ab = product while b goes to zero. The only stationary point is a saddle at the origin."""
    product, height = random.uniform(0.5, 3), random.choice([0, 1])
    residuals = lambda p: np.hstack([p[0] * p[1] - product, p[1], height])
    return Problem.from_residuals(residuals, random.uniform(0.5, 2, 2), None)


@trap
def saturation_of_convex_data(random):
    """The straighter the curve, the better it fits, so its height and its knee run off together."""
    model = lambda t, top, log_knee: top * t / (np.exp(log_knee) + t)
    y = T ** random.uniform(1.05, 1.5)
    return Problem.from_model(model, T, y, [random.uniform(3, 9), random.normal()], None)


@trap
def logistic_curve_through_a_step(random):
    """Steepening about the step lowers every residual, but for two at the step that it leaves."""
    step = T[random.integers(8, 22)]
    t, y = np.append(T, step), np.append(step < T, 1.0)
    model = lambda t, a, b: 1 / (1 + np.exp(-a - b * t))
    return Problem.from_model(model, t, y, random.normal(0, 0.5, 2), None)


@trap
def log_linear_group_below_zero(random):
    """Lowering the intercept, and raising the other group to match, lowers ten residuals."""
    x = np.array([np.arange(30) >= 10, random.normal(size=30)])
    model = lambda x, a, b, c: np.exp(a + b * x[0] + c * x[1])
    y = np.where(x[0], model(x, 0, 1, 0.3) + random.normal(0, 0.1, 30), -random.uniform(0, 0.2, 30))
    return Problem.from_model(model, x, y, np.zeros(3), None)


# Minima at infinity beside a redundancy, which lets one variable undo the move of another.


def league(random, unbeaten):
    """Bradley and Terry's strengths of six teams, of which the first few never lose to the rest."""
    wins = random.integers(1, 5, (6, 6)).astype(float)
    wins[unbeaten:, :unbeaten] = 0
    cost = lambda p: np.sum(wins * np.log(1 + np.exp(p[None, :] - p[:, None])))

    def gradient(p):
        upsets = wins * expit(p[None, :] - p[:, None])
        return upsets.sum(axis=0) - upsets.sum(axis=1)

    return Problem(cost, gradient, random.normal(0, 0.3, 6), None)


@trap
def league_with_an_unbeaten_team(random):
    return league(random, 1)


@trap
def league_with_two_divisions(random):
    return league(random, 2)


@sound
def even_league(random):
    problem = league(random, 0)
    best = scipy.optimize.minimize(problem.cost, problem.start, jac=problem.gradient, tol=1e-9)
    return replace(problem, least=best.fun)


@trap
def softmax_weight_of_an_absent_component(random):
    sample = np.append(random.normal(0, 1, 50), random.normal(3, 1, 50))
    densities = np.exp(-0.5 * (sample[:, None] - np.array([0, 3, 12])) ** 2)
    cost = lambda p: -np.sum(np.log(densities @ (np.exp(p) / np.exp(p).sum())))

    def gradient(p):
        shares = densities * softmax(p)
        return len(sample) * softmax(p) - (shares.T / shares.sum(axis=1)).sum(axis=1)

    return Problem(cost, gradient, random.normal(0, 0.3, 3), None)


@trap
def rank_one_completion_of_a_zero_corner(random):
    """As the corner's product nears zero, the entry opposite it must grow without end."""
    a, b = random.uniform(0.5, 2, 2)
    residuals = lambda p: np.hstack([p[0] * p[2], p[0] * p[3] - a, p[1] * p[2] - b, 0.4])
    return Problem.from_residuals(residuals, random.uniform(0.5, 2, 4), None)


# Shelves. Each floor is monotonic, and passes through zero beyond a place with little or no slope.


@trap
def straight_shelf(random):
    height = random.uniform(0.5, 3)
    return valley(random, lambda u: height + np.tanh(u) - u, 0.0, begin=(-3, -0.5))


@trap
def curved_shelf(random):
    return valley(random, lambda u: 1 - u**5, 0.0, parabola(random), begin=(-1.2, -0.4))


@trap
def long_terrace(random):
    length = random.uniform(15, 35)
    return valley(random, lambda u: 1 + softplus(-u) - softplus(u - length), 0.0)


# Saddles that a symmetry holds the run on.


@trap
def twin_decays_from_one_rate(random):
    model = lambda t, first, second: np.exp(-first * t) + np.exp(-second * t)
    y = model(T, random.uniform(0.2, 0.6), random.uniform(1.5, 4))
    return Problem.from_model(model, T, y, np.full(2, random.uniform(0.3, 3)), 0.0)


@trap
def ranging_from_the_line_of_beacons(random):
    """The cost is convex in a + b and a² + b², which range over a convex set."""
    model = lambda beacon, a, b: (a - beacon) ** 2 + (b - beacon) ** 2
    beacons, along, across = random.uniform(-3, 3, 6), random.normal(), random.uniform(0.5, 2)
    y = model(beacons, along + across, along - across)
    return Problem.from_model(model, beacons, y, np.full(2, random.normal()), 0.0)


@trap
def rank_one_factors_from_zero(random):
    """Every local minimum is the leading singular pair."""
    matrix = random.normal(size=(3, 3))
    rows, columns = np.repeat(np.eye(3), 3, axis=0), np.tile(np.eye(3), (3, 1))
    residuals = lambda p: (rows @ p[:3]) * (columns @ p[3:]) - matrix.ravel()
    least = 0.5 * np.sum(scipy.linalg.svdvals(matrix)[1:] ** 2)
    return Problem.from_residuals(residuals, np.zeros(6), least)


# Parameters with no effect at the start. The first two are linear fits in polar coordinates.

ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)


@trap
def phase_of_no_amplitude(random):
    """The first phase is a quarter turn off, so the amplitude has no slope either."""
    model = lambda t, amplitude, phase, mean: amplitude * np.cos(t - phase) + mean
    y = model(ANGLES, 2, random.uniform(-3, 3), 1) + random.normal(0, 0.1, 24)
    best_phase = np.arctan2(y @ np.sin(ANGLES), y @ np.cos(ANGLES))
    least = linear_least([np.cos(ANGLES), np.sin(ANGLES), np.ones(24)], y)
    return Problem.from_model(model, ANGLES, y, [0, best_phase + np.pi / 2, 0], least)


@trap
def axis_of_an_isotropic_start(random):
    model = lambda t, a, b, axis: a * np.cos(t - axis) ** 2 + b * np.sin(t - axis) ** 2
    y = model(ANGLES, 5, 2, random.uniform(0, 3)) + random.normal(0, 0.1, 24)
    least = linear_least([np.cos(2 * ANGLES), np.sin(2 * ANGLES), np.ones(24)], y)
    return Problem.from_model(model, ANGLES, y, [3, 3, random.uniform(0, 3)], least)


@trap
def peak_beyond_the_data(random):
    """The overlap of the two peaks grows all the way in."""
    model = lambda t, height, centre: height * np.exp(-2 * (t - centre) ** 2)
    y = model(T, 3, random.uniform(1.5, 2.5))
    return Problem.from_model(model, T, y, [1, random.uniform(6, 12)], 0.0)


# Huge offsets in x. The truth comes from the same fit with the offset taken out.


@trap
def drift_since_an_epoch(random):
    epoch, seconds = np.round(log_uniform(random, 1e7, 1e12)), 2.0 * np.arange(50)
    y = 20 - 0.05 * seconds + random.normal(0, 0.5, 50)
    least = linear_least([np.ones(50), seconds], y)
    line = lambda t, slope, intercept: slope * t + intercept
    rounding = 3 * 50 * np.spacing(0.05 * epoch)  # A gain counts from three noises on.
    return Problem.from_model(line, epoch + seconds, y, [0, 1], least, noise_allowance=rounding)


@trap
def drift_in_milliseconds_from_zero(random):
    """The first fit is the mean, and the valley from there falls by 10⁻¹¹ over a span."""
    epoch, ticks = np.round(random.uniform(1e12, 3e12)), np.arange(80.0)
    y = 1 + random.uniform(0.05, 0.2) * ticks + random.normal(size=80)
    least = linear_least([np.ones(80), ticks], y)
    line = lambda t, intercept, slope: intercept + slope * t
    return Problem.from_model(line, epoch + ticks, y, [0, 0], least, noise_allowance=1e-3 * least)


@trap
def growth_by_calendar_year(random):
    years = np.arange(25.0)
    y = 5 * np.exp(random.uniform(0.02, 0.1) * years) + random.normal(0, 0.2, 25)
    least = separable_least(lambda rate: np.exp(rate * years), y, 0, 0.2)
    return Problem.from_model(lambda t, a, b: np.exp(a + b * t), 2000 + years, y, [1, 0], least)


@trap
def vertex_on_a_carrier(random):
    """A linear fit of a parabola, in the coordinates of its vertex."""
    carrier, detuning = np.round(log_uniform(random, 1e6, 1e11)), np.arange(-15.0, 16)
    model = lambda f, top, curvature, centre: top - curvature * (f - centre) ** 2
    y = model(detuning, 2, 0.01, random.uniform(-2, 2)) + random.normal(0, 0.02, 31)
    least = linear_least([np.ones(31), detuning, detuning**2], y)
    return Problem.from_model(model, carrier + detuning, y, [1, 0.02, carrier + 5], least)


# Minima with no curvature, or with none that JᵀJ shows.


@sound
def flat_bottom(random):
    return valley(random, lambda u: np.tanh(u) * u, 0.0, begin=(1, 2))


@sound
def curved_flat_bottom(random):
    return valley(random, lambda u: u**2, 0.0, parabola(random), begin=(1, 2))


@sound
def raised_flat_bottom(random):
    height = random.uniform(0.3, 3)
    return valley(random, lambda u: np.hstack([u**2, height]), height**2 / 2, begin=(1, 2))


@sound
def residual_that_turns_above_zero(random):
    height = random.uniform(0.3, 3)
    return valley(random, lambda u: height * np.cosh(u), height**2 / 2, begin=(1, 2))


# Redundant parameters.


def decay_data(random):
    """Data of a decay, and their least cost. A tail of mixed signs would add minima."""
    y = decay(T, random.uniform(2, 5), random.uniform(0.5, 1.5)) * random.normal(1, 0.03, 30)
    return y, separable_least(lambda rate: np.exp(-rate * T), y, 0.1, 3)


@sound
def intercept_and_every_dummy(random):
    dummies = np.eye(3)[:, np.arange(30) % 3]
    y = random.normal(0, 3, 3) @ dummies + random.normal(size=30)
    model = lambda x, mean, a, b, c: mean + a * x[0] + b * x[1] + c * x[2]
    return Problem.from_model(model, dummies, y, random.normal(size=4), linear_least(dummies, y))


@sound
def amplitude_and_delay(random):
    y, least = decay_data(random)
    model = lambda t, a, rate, delay: a * np.exp(-rate * (t - delay))
    return Problem.from_model(model, T, y, random.uniform([1, 0.5, -0.5], [4, 2, 0.5]), least)


@sound
def ring_of_minima(random):
    y, least = decay_data(random)
    model = lambda t, a, b, c: a * np.exp(-(b**2 + c**2) * t)
    return Problem.from_model(model, T, y, random.uniform([1, 0.3, 0.3], [4, 1.2, 1.2]), least)


@sound
def unused_parameter(random):
    y, least = decay_data(random)
    model = lambda t, a, unused, rate: a * np.exp(-rate * t)
    return Problem.from_model(model, T, y, random.uniform(0.5, 2, 3), least)


# Convex costs that are level over a whole region.


@sound
def squared_hinge_with_a_margin(random):
    points = random.normal(size=(15, 3))
    normal = np.linalg.qr(random.normal(size=(3, 1)))[0].ravel()
    points = points * np.sign(points @ normal)[:, None] + 0.3 * normal
    return Problem.from_residuals(lambda w: positive_part(1 - points @ w), -normal, 0.0)


@sound
def raised_dead_zone(random):
    height, width = random.uniform(0.3, 3), random.uniform(0.3, 2)
    floor = lambda u: np.hstack([positive_part(u - width) + positive_part(-u - width), height])
    return valley(random, floor, height**2 / 2, begin=(3, 6))


# Minima that are far off, but there.


@sound
def distant_root(random):
    distance = log_uniform(random, 1e2, 1e4)
    return valley(random, lambda u: np.arcsinh((u - distance) / 10), 0.0)


@sound
def valley_that_turns_up_late(random):
    middle = random.uniform(4, 10)
    floor = lambda u: 1 + np.exp(-u) + np.exp(u - 2 * middle)
    return valley(random, floor, floor(middle) ** 2 / 2)


# Ordinary fits, in unusual conditions.


@sound
def odd_units(random):
    volt, second = log_uniform(random, 1e-12, 1e12, 2)
    model = lambda t, top, root: top * t / (root**2 + t)  # A pole among the data would add minima.
    y = model(T, 3, random.uniform(0.7, 1.4)) + random.normal(0, 0.03, 30)
    least = volt**2 * separable_least(lambda root: model(T, 1, root), y, 0.3, 2.5)
    start = random.uniform(0.5, 3, 2) * [volt, np.sqrt(second)]
    return Problem.from_model(model, second * T, volt * y, start, least)


@sound
def exact_data(random):
    """The true offset is zero, so no test relative to x or to the cost can be met."""
    model = lambda t, a, power, offset: a * t**power + offset
    y = model(T, random.uniform(1, 3), random.uniform(1.2, 2), 0)
    return Problem.from_model(model, T, y, random.uniform(0.8, 2, 3), 0.0)


@sound
def amplitudes_held_at_zero(random):
    bands = np.exp(-2 * (T - np.linspace(0.5, 3.5, 5)[:, None]) ** 2)
    y = random.permutation([2, 1, 3, -0.5, -1]) @ bands + random.normal(0, 0.05, 30)
    model = lambda x, *amplitudes: sum(a * band for a, band in zip(amplitudes, x, strict=True))
    least = 0.5 * scipy.optimize.nnls(bands.T, y)[1] ** 2
    bounds = np.zeros(5), np.full(5, np.inf)
    return Problem.from_model(model, bands, y, np.ones(5), least, bounds=bounds)


@sound
def absent_peak(random):
    """The data lie below the best line everywhere, so any peak harms, and its place is moot."""
    t = T - T.mean()
    y = random.normal() * t - random.uniform(0.2, 0.4, 30)
    model = lambda t, slope, height, centre: slope * t + height * np.exp(-4 * (t - centre) ** 2)
    bounds = np.array([-np.inf, 0, -1.5]), np.array([np.inf, np.inf, 1.5])
    start = [0, 1, random.uniform(-1, 1)]
    return Problem.from_model(model, t, y, start, linear_least([t], y), bounds=bounds)


def blurred_decay(random, blur, error):
    """A fit whose model has errors of size `error`, though its gradient is exact."""
    y, least = decay_data(random)
    clean = Problem.from_model(decay, T, y, random.uniform(0.5, 2, 2), least)
    rough = Problem.from_model(lambda t, *p: blur(t, np.array(p, float)), T, y, clean.start, least)
    deviation = np.sqrt(2 * least) * error  # Of the cost.
    return replace(
        rough, gradient=clean.gradient, clean_cost=clean.cost, noise_allowance=30 * deviation
    )


@sound
def noisy_model(random):
    error = log_uniform(random, 1e-10, 1e-5)
    # The point seeds its own noise, so that one run does not alter the next.
    noise = lambda p: np.random.default_rng(p.view(np.uint64)).normal(0, error, 30)
    return blurred_decay(random, lambda t, p: decay(t, *p) + noise(p), error)


@sound
def float32_model(random):
    in_float32 = lambda t, p: decay(np.float32(t), *np.float32(p)).astype(float)
    return blurred_decay(random, in_float32, 3 * np.finfo(np.float32).eps)


@sound
def float32_exponent(random):
    """The amplitude acts smoothly, which can hide the stairs of the rate."""
    partly = lambda t, p: p[0] * np.exp(np.float32(-p[1] * t)).astype(float)
    return blurred_decay(random, partly, 3 * np.finfo(np.float32).eps)


@sound
def model_that_prints_its_output(random):
    decimals = random.integers(5, 11)
    return blurred_decay(random, lambda t, p: decay(t, *p).round(decimals), 0.3 * 10.0**-decimals)


@trap
def float32_saturation_of_convex_data(random):
    """The straighter the curve the better, until the stairs of its exponential make pits."""
    y = 2 * T + 0.05 * T**2 + random.normal(0, 0.05, 30)
    smooth = lambda t, a, tau: a * (1 - np.exp(-t / tau))
    rough = lambda t, a, tau: a * (1 - np.exp(np.float32(-t / np.array(tau, float))))
    start, bounds = random.uniform(1, 3, 2), (np.zeros(2), np.full(2, np.inf))
    clean = Problem.from_model(smooth, T, y, start, None)
    return replace(
        Problem.from_model(rough, T, y, start, None, bounds=bounds), gradient=clean.gradient
    )


@trap
def negative_binomial_of_narrow_counts(random):
    """Their variance is below their mean, so the likelihood rises all the way to Poisson's."""
    counts = random.binomial(10, random.uniform(0.4, 0.6), 200)

    def cost(p):
        mean, r = np.exp(p)
        shares = r * np.log(r / (r + mean)) + counts * np.log(mean / (r + mean))
        return -np.sum(gammaln(counts + r) - gammaln(r) + shares)

    def gradient(p):
        mean, r = np.exp(p)
        excess = (counts - mean) / (r + mean)
        by_r = digamma(counts + r) - digamma(r) + np.log(r / (r + mean)) - excess
        return -r * np.array([excess.sum(), by_r.sum()])

    return Problem(cost, gradient, random.normal(0, 0.5, 2), None)


@trap
def skew_normal_from_no_skew(random):
    """The best normal distribution is a stationary point, past which the cost falls as a cube."""
    sample = scipy.stats.skewnorm.rvs(random.choice([-2, 2]), size=300, random_state=random)

    def cost(p):
        z = (sample - p[0]) * np.exp(-p[1])
        return np.sum(p[1] + z**2 / 2 - log_ndtr(p[2] * z))

    def gradient(p):
        z = (sample - p[0]) * np.exp(-p[1])
        hazard = np.exp(-((p[2] * z) ** 2) / 2 - log_ndtr(p[2] * z)) / np.sqrt(2 * np.pi)
        by_z = z - p[2] * hazard
        return np.array([-by_z.sum() * np.exp(-p[1]), np.sum(1 - by_z * z), -hazard @ z])

    side = np.sign(scipy.stats.skew(sample))
    best = scipy.optimize.minimize(cost, [0, 0, 2 * side], jac=gradient, tol=1e-9)
    return Problem(cost, gradient, np.append(random.normal(0, 0.5, 2), 0), best.fun)


def gaussian_process_terms(y, log_length):
    """Return yᵀC⁻¹y and log det C, for C[i, j] = q^((i - j)²) with q = exp(-1 / (2 length²)).

    The reflection coefficients of this Toeplitz matrix are -(-q)^k. So a lattice filter whitens y
    without forming C, and loses half the digits that a Cholesky factor does.
    """
    q = np.exp(-0.5 * np.exp(-2 * log_length))
    forward, backward, variance, square, log_det = y, y, 1.0, 0.0, 0.0
    for k in range(1, len(y) + 1):
        square, log_det = square + forward[0] ** 2 / variance, log_det + np.log(variance)
        reflection, ahead, behind = -((-q) ** k), forward[1:], backward[:-1]
        forward, backward = ahead - reflection * behind, behind - reflection * ahead
        variance *= 1 - reflection**2
    return square, log_det


@sound
def gaussian_process_with_no_noise_term(random):
    """Its covariance has a condition number of 1e10 to 1e13, and no factor a little further on."""
    size = 20
    gaps = np.subtract.outer(np.arange(size), np.arange(size)) ** 2.0
    covariance = lambda p: np.exp(2 * p[0] - 0.5 * gaps * np.exp(-2 * p[1]))
    truth = [random.normal(), np.log(2.8)]
    y = np.linalg.cholesky(covariance(truth)) @ random.normal(size=size)

    def whitener(p):
        try:
            factor = np.linalg.cholesky(covariance(p))
        except np.linalg.LinAlgError:
            return np.full((size, size), np.nan)
        return scipy.linalg.solve_triangular(factor, np.eye(size), lower=True, check_finite=False)

    def cost(p):
        inverse = whitener(p)
        return 0.5 * np.sum((inverse @ y) ** 2) - np.sum(np.log(np.diag(inverse)))

    def gradient(p):
        inverse = whitener(p)
        white = inverse @ y
        by_length = inverse @ (covariance(p) * gaps * np.exp(-2 * p[1])) @ inverse.T
        return np.array(
            [size - white @ white, (np.trace(by_length) - white @ by_length @ white) / 2]
        )

    def clean_cost(p):
        square, log_det = gaussian_process_terms(y, p[1])
        return 0.5 * (square * np.exp(-2 * p[0]) + log_det) + size * p[0]

    def profile(log_length):
        square = gaussian_process_terms(y, log_length)[0]
        return clean_cost([0.5 * np.log(square / size), log_length])

    best = scalar_minimum(profile, 0, 1.7)
    if not 2.6 < np.exp(best.x) < 3.1:  # The noise would be trifling, or overwhelming.
        return gaussian_process_with_no_noise_term(random)
    start, least = np.array([0, random.uniform(0, 0.4)]), best.fun
    # This much is a seventh of a standard error.
    return Problem(cost, gradient, start, least, clean_cost=clean_cost, noise_allowance=0.01)
