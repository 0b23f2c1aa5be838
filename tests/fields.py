"""Problems from many fields, written as their people write them, with no thought for the tape.

Each objective's builder returns (fun, x0, bounds), and each model's (model, x, parameters).
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
from numpy import exp, pi, sqrt, zeros
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.spatial.distance import cdist, pdist
from scipy.spatial.transform import Rotation
from scipy.special import expit, gammaln, logsumexp


def kalman_filter(random):
    """Econometrics: a local linear trend."""
    y = np.cumsum(np.cumsum(random.normal(0, 0.1, 150)) + random.normal(0, 0.5, 150))
    y += random.normal(0, 1, 150)

    def negative_log_likelihood(theta):
        noise, level, slope = np.exp(theta)
        transition, reading = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])
        state, covariance, total = np.array([y[0], 0.0]), 10 * np.eye(2), 0.0
        for observed in y[1:]:
            state = transition @ state
            covariance = transition @ covariance @ transition.T + np.diag([level, slope])
            innovation = observed - reading @ state
            variance = reading @ covariance @ reading.T + noise
            gain = covariance @ reading.T @ np.linalg.inv(variance)
            state = state + gain @ innovation
            covariance = covariance - gain @ reading @ covariance
            total += 0.5 * (np.log(variance[0, 0]) + innovation[0] ** 2 / variance[0, 0])
        return total

    return negative_log_likelihood, np.zeros(3), None


def hidden_markov(random):
    """Ecology: the forward algorithm for two kinds of movement."""
    states = np.cumsum(random.random(300) < 0.1) % 2
    steps = random.gamma(np.array([2.0, 5.0])[states], np.array([0.5, 1.2])[states])

    def fun(p):
        stay = expit(p[:2])
        transition = np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        densities = np.empty((len(steps), 2))
        for k in range(2):
            densities[:, k] = stats.gamma.pdf(steps, a=np.exp(p[2 + k]), scale=np.exp(p[4 + k]))
        forward, total = np.ones(2) / 2, 0
        for row in densities:
            forward = forward.dot(transition) * row
            scale = forward.sum()
            total += math.log(scale)
            forward /= scale
        return -total

    return fun, np.array([1.5, 1.5, 0.5, 1.5, -0.5, 0.2]), None


def cox_regression(random):
    """Medicine: a partial likelihood, from a data frame."""
    table = pd.DataFrame(random.normal(size=(800, 4)), columns=["age", "dose", "mass", "score"])
    table["time"] = random.exponential(np.exp(-table.to_numpy() @ [0.5, -0.7, 0.2, 0]))
    table["died"] = random.random(800) < 0.7
    table = table.sort_values("time", ascending=False)

    def fun(beta):
        risk = table[["age", "dose", "mass", "score"]].values @ beta
        risk = risk + 0.1 * beta[0] * table.age * table["dose"]
        at_risk = np.log(np.cumsum(np.exp(risk)))
        return -np.sum((risk - at_risk)[table["died"]])

    return fun, np.zeros(4), None


@dataclass
class Logit:
    """Transport: a choice among modes, as a class."""

    features: np.ndarray
    chosen: np.ndarray

    def utilities(self, beta):
        constants = np.concatenate(([0], beta[:3]))
        return np.einsum("nja,a->nj", self.features, np.asarray(beta[3:])) + constants

    def log_shares(self, beta):
        utilities = self.utilities(beta)
        return utilities - logsumexp(utilities, axis=1, keepdims=True)

    def cost(self, beta):
        return -np.take_along_axis(self.log_shares(beta), self.chosen[:, None], axis=1).mean()


def discrete_choice(random):
    features = random.normal(size=(2000, 4, 5))
    chosen = np.argmax(features @ [1, -1, 0.5, 0, 2] + random.gumbel(size=(2000, 4)), axis=1)
    return Logit(features, chosen).cost, np.zeros(8), None


def scaling(random):
    """Psychometrics: place 40 points so as to keep their distances."""
    points = random.normal(size=(40, 2))
    wanted = pdist(points) * random.lognormal(0, 0.05, 780)
    fun = lambda z: ((pdist(z.reshape(-1, 2)) - wanted) ** 2).sum() + 1e-3 * z @ z
    return fun, (points + random.normal(0, 0.3, (40, 2))).ravel(), None


def registration(random):
    """Robotics: align two clouds of points."""
    cloud = random.normal(size=(60, 3))
    target = Rotation.from_rotvec([0.2, -0.1, 0.15]).apply(cloud) + 0.1

    def rotation(vector):
        angle = np.linalg.norm(vector)
        if angle < 1e-12:
            return np.eye(3)
        x, y, z = vector / angle
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return np.identity(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross

    def fun(pose):
        moved = cloud @ rotation(pose[:3]).T + pose[3:]
        return -np.exp(-cdist(moved, target, "sqeuclidean") / 0.5).sum()

    return fun, np.zeros(6), None


def heat_source(random):
    """Inverse problems: find the conductivities of a rod, by finite elements."""
    size = 30

    def temperatures(conductivity):
        stiffness = np.zeros((size + 1, size + 1))
        for e in range(size):
            stiffness[e : e + 2, e : e + 2] += conductivity[e] * np.array([[1, -1], [-1, 1]])
        return scipy.linalg.solve(stiffness[1:, 1:], np.ones(size) / size)

    seen = temperatures(1 + 0.5 * np.sin(np.arange(size) / 4)) + random.normal(0, 0.01, size)
    fun = lambda u: np.sum((temperatures(np.exp(u)) - seen) ** 2) + 0.01 * np.sum(np.diff(u) ** 2)
    return fun, np.zeros(size), None


def denoising(random):
    """Imaging: smoothed total variation, with sparse differences."""
    side = 40
    noisy = np.kron(random.random((4, 4)), np.ones((10, 10))) + random.normal(0, 0.1, (side, side))
    step = scipy.sparse.diags([-1.0, 1.0], [0, 1], (side, side))
    operators = {
        "x": scipy.sparse.kron(scipy.sparse.eye(side), step).tocsr(),
        "y": scipy.sparse.kron(step, scipy.sparse.eye(side)).tocsr(),
    }

    def fun(u):
        slopes = sqrt(operators["x"].dot(u) ** 2 + (operators["y"] @ u) ** 2 + 1e-3)
        return 0.5 * np.linalg.norm(u - noisy.ravel()) ** 2 + 0.1 * slopes.sum()

    return fun, noisy.ravel().copy(), None


def pulse_shaping(random):
    """Quantum control: turn a qubit over with 20 amplitudes."""
    pauli_x, pauli_z = np.array([[0, 1], [1, 0]]), np.diag([1.0, -1.0])

    def infidelity(amplitudes):
        state = np.array([1, 0], dtype=complex)
        for amplitude in amplitudes:
            state = scipy.linalg.expm(-0.2j * (0.5 * pauli_z + amplitude * pauli_x)) @ state
        return 1 - abs(state[1]) ** 2 + 0.01 * np.mean(amplitudes**2)

    return infidelity, random.uniform(0.2, 0.5, 20), [(-1, 1)] * 20


def small_network(random):
    """Machine learning: one hidden layer, with its weights in a dict."""
    inputs = random.uniform(-2, 2, (300, 2))
    targets = np.sin(inputs[:, :1]) * inputs[:, 1:]
    shapes = {"w1": (2, 6), "b1": (6,), "w2": (6, 1), "b2": (1,)}

    def unpack(flat):
        ends = np.cumsum([np.prod(shape) for shape in shapes.values()])
        return {k: w.reshape(shapes[k]) for k, w in zip(shapes, np.split(flat, ends), strict=False)}

    def loss(flat):
        w = unpack(flat)
        outputs = np.tanh(inputs.dot(w["w1"]) + w["b1"]).dot(w["w2"]) + w["b2"]
        return np.square(outputs - targets).mean() + 1e-3 * sum((v**2).sum() for v in w.values())

    return loss, random.normal(0, 0.5, 25), None


def overdispersed_counts(random):
    """Genomics: a negative binomial regression, with an early return."""
    design = np.column_stack([np.ones(400), random.normal(size=(400, 2))])
    counts = random.negative_binomial(3, 3 / (3 + np.exp(design @ [2, 0.5, -0.3])))

    def fun(params):
        *beta, size = params
        if size <= 0 or not np.all(np.isfinite(params)):
            return np.inf
        mean = np.exp(np.dot(design, beta))
        terms = gammaln(counts + size) - gammaln(size) + size * np.log(size / (size + mean))
        return -float(np.sum(terms + counts * np.log(mean / (size + mean))))

    return fun, np.array([1.0, 0, 0, 1]), None


def minimum_variance(random):
    """Finance: a correlated factor model, by its eigenvalues and determinant."""
    returns = random.normal(size=(250, 1)) * random.uniform(0.5, 1, 6) + random.normal(
        size=(250, 6)
    )

    def fun(p):
        covariance = np.outer(p[:6], p[:6]) + np.diag(np.exp(p[6:]))
        sample = np.cov(returns - returns.mean(0) * p[0] / 10, rowvar=False)
        spread = np.linalg.eigvalsh(covariance)
        fit = np.trace(np.linalg.solve(covariance, sample)) + np.log(np.linalg.det(covariance))
        return fit + 1e-3 * spread[-1] / spread[0]

    return fun, np.append(np.full(6, 0.5), np.linspace(-0.3, 0.3, 6)), None


def pharmacokinetics():
    """Repeated doses in two compartments, by Runge-Kutta steps."""

    def rates(amounts, absorption, clearance):
        gut, blood = amounts
        return np.array(
            [-absorption * gut, absorption * gut - clearance * blood / (1 + blood / 50)]
        )

    def model(t, absorption, clearance, volume):
        amounts, out, step = np.zeros(2), np.empty(len(t)), t[1] - t[0]
        for k, now in enumerate(t):
            if now % 12 == 0:
                amounts[0] += 100
            out[k] = amounts[1] / volume
            first = rates(amounts, absorption, clearance)
            amounts = amounts + step * rates(amounts + step / 2 * first, absorption, clearance)
        return out

    return model, np.arange(0, 36, 0.5), [0.8, 0.3, 20]


def thin_film():
    """Optics: the reflectance of two layers, by transfer matrices."""

    def model(wavelengths, first, second, index):
        total = np.tile(np.eye(2, dtype=complex), (len(wavelengths), 1, 1))
        for n, depth in ((index + 0.01j, first), (1.45, second)):
            phase = 2 * pi * n * depth / wavelengths
            layer = np.empty((len(wavelengths), 2, 2), dtype=complex)
            layer[:, 0, 0] = layer[:, 1, 1] = np.cos(phase)
            layer[:, 0, 1], layer[:, 1, 0] = -1j * np.sin(phase) / n, -1j * n * np.sin(phase)
            total = total @ layer
        top, bottom = (total @ np.array([1, 3.5])).T
        return np.abs((top - bottom) / (top + bottom)) ** 2

    return model, np.linspace(400, 900, 200), [80, 120, 2.1]


def orbit():
    """Astronomy: radial velocities, with Kepler's equation solved until it converges."""

    def model(t, amplitude, period, eccentricity, omega):
        mean = 2 * pi * t / period
        anomaly = mean.copy()
        for _ in range(30):
            change = (anomaly - eccentricity * np.sin(anomaly) - mean) / (
                1 - eccentricity * np.cos(anomaly)
            )
            anomaly -= change
            if np.max(np.abs(change)) < 1e-12:
                break
        ratio = sqrt((1 + eccentricity) / (1 - eccentricity))
        true = 2 * np.arctan(ratio * np.tan(anomaly / 2))
        return amplitude * (np.cos(true + omega) + eccentricity * np.cos(omega))

    return model, np.linspace(0.1, 30, 80), [50, 17, 0.3, 1.0]


def options():
    """Finance: the prices of calls, under a smile that is a spline."""
    knots = [-0.6, -0.2, 0.2, 0.6]

    def model(strikes, a, b, c, d):
        volatility = CubicSpline(knots, [a, b, c, d])(np.log(strikes / 100))
        upper = (np.log(100 / strikes) + volatility**2 / 2) / volatility
        return 100 * stats.norm.cdf(upper) - strikes * stats.norm.cdf(upper - volatility)

    return model, np.linspace(60, 170, 45), [0.45, 0.3, 0.27, 0.35]


def scattering():
    """Soft matter: spheres with a spread of radii."""

    def model(q, scale, radius, spread):
        radii = np.linspace(0.5 * radius, 1.5 * radius, 41)
        weights = exp(-0.5 * ((radii - radius) / spread) ** 2)
        u = np.outer(q, radii)
        form = (3 * (np.sin(u) - u * np.cos(u)) / u**3) ** 2
        return np.log(scale * np.average(form, axis=1, weights=weights))

    return model, np.linspace(0.01, 0.25, 120), [100, 40, 5]


def rainfall_runoff():
    """Hydrology: a bucket that spills, routed through a unit hydrograph."""
    rain = np.random.default_rng(3).gamma(0.4, 12, 200)

    def model(rain, capacity, drainage, delay):
        store, flow = 10.0, zeros(len(rain))
        for day in range(len(rain)):
            store += rain[day]
            spill = max(0, store - capacity)
            store = min(store, capacity)
            flow[day] = spill + drainage * store
            store *= 1 - drainage
        response = np.exp(-np.arange(10) / delay)
        return np.convolve(flow, response / sum(response))[: rain.size]

    return model, rain, [45, 0.1, 2]


def spot():
    """Microscopy: a tilted Gaussian on a grid of pixels."""

    def model(grid, height, x0, y0, width, angle, floor):
        x, y = grid
        along = (x - x0) * math.cos(angle) + (y - y0) * math.sin(angle)
        across = (y - y0) * math.cos(angle) - (x - x0) * math.sin(angle)
        return (floor + height * np.exp(-(along**2 / 4 + across**2) / width**2)).ravel()

    return model, np.array(np.meshgrid(np.arange(21.0), np.arange(21.0))), [90, 10, 9, 2.5, 0.5, 8]


OBJECTIVES = (
    *(kalman_filter, hidden_markov, cox_regression, discrete_choice, scaling, registration),
    *(heat_source, denoising, pulse_shaping, small_network, overdispersed_counts, minimum_variance),
)
MODELS = pharmacokinetics, thin_film, orbit, options, scattering, rainfall_runoff, spot
