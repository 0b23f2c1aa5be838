"""The 35 sums of squares of Moré, Garbow and Hillstrom, with their starts and published minima.

"Testing unconstrained optimization software", ACM Transactions on Mathematical Software 7 (1981).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from nist import REGRESSIONS


class Function(NamedTuple):
    residuals: Callable
    start: np.ndarray
    minima: tuple[float, ...]  # Sums of squares, not halved. Any but the first is a local minimum.


FUNCTIONS = {}


def listed(start, *minima):
    def add(residuals):
        FUNCTIONS[residuals.__name__] = Function(residuals, np.array(start, float), minima)
        return residuals

    return add


def up_to(count):
    return np.arange(1.0, count + 1)


def thousandths(text):
    return np.array(text.split(), float) / 1000


def from_nist(name, x):
    data = REGRESSIONS[name]
    return data.model(data.x, *x) - data.y


@listed([-1.2, 1], 0)
def rosenbrock(x):
    return np.hstack([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@listed([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    a, b = x
    return np.array([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@listed([0, 1], 0)
def powell_badly_scaled(x):
    return np.array([1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001])


@listed([1, 1], 0)
def brown_badly_scaled(x):
    return np.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@listed([1, 1], 0)
def beale(x):
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** np.arange(1, 4))


@listed([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = up_to(10)
    return 2 + 2 * i - np.exp(i * x[0]) - np.exp(i * x[1])


@listed([-1, 0, 0], 0)
def helical_valley(x):
    turns = np.arctan(x[1] / x[0]) / (2 * np.pi) + np.where(x[0] < 0, 0.5, 0)
    return np.array([10 * (x[2] - 10 * turns), 10 * (np.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


BARD = thousandths("140 180 220 250 290 320 350 390 370 580 730 960 1340 2100 4390")


@listed([1, 1, 1], 8.21487e-3)
def bard(x):
    i = up_to(15)
    return BARD - x[0] - i / ((16 - i) * x[1] + np.minimum(i, 16 - i) * x[2])


BELL = thousandths("0.9 4.4 17.5 54 129.5 242 352.1 398.9 352.1 242 129.5 54 17.5 4.4 0.9")


@listed([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    t = (8 - up_to(15)) / 2
    return x[0] * np.exp(-x[1] * (t - x[2]) ** 2 / 2) - BELL


@listed([0.02, 4000, 250], 87.9458)
def meyer(x):
    return from_nist("MGH10", x)


@listed([5, 2.5, 0.15], 0)
def gulf(x):
    t = up_to(99) / 100
    gap = 25 + (-50 * np.log(t)) ** (2 / 3) - x[1]
    return np.exp(-((gap**2) ** (x[2] / 2)) / x[0]) - t


@listed([0, 10, 20], 0)
def box(x):
    t = up_to(10) / 10
    return np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@listed([3, -1, 0, 1], 0)
def powell_singular(x):
    a, b, c, d = (x[k::4] for k in range(4))
    return np.hstack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@listed([-3, -1, -3, -1], 0)
def wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return np.array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@listed([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x):
    return from_nist("MGH09", x)


@listed([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = up_to(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@listed([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    return from_nist("MGH17", x)


# The paper also gives 5.65565e-3, where two terms coincide. If their signs agree, it is a saddle.
@listed([1, 2, 1, 1, 1, 1], 0)
def biggs_exp6(x):
    t = up_to(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4]) - y


OSBORNE = thousandths("""
    1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606 602 626 651 724 649 649
    694 644 624 661 612 558 533 495 500 423 395 375 372 391 396 405 428 429 523 562 607 653
    672 708 633 668 645 632 591 559 597 625 739 710 729 720 636 581 428 292 162 98 54
""")


@listed([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    t = np.arange(65) / 10
    peaks = sum(x[k] * np.exp(-x[k + 4] * (t - x[k + 7]) ** 2) for k in (1, 2, 3))
    return x[0] * np.exp(-t * x[4]) + peaks - OSBORNE


@listed(np.zeros(9), 1.39976e-6)
def watson(x):
    powers = np.vander(up_to(29) / 29, 9, increasing=True)
    slopes = (powers[:, :-1] * up_to(8)) @ x[1:]
    return np.hstack([slopes - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1])


@listed([-1.2, 1] * 5, 0)
def extended_rosenbrock(x):
    return rosenbrock(x)


@listed([3, -1, 0, 1] * 3, 0)
def extended_powell_singular(x):
    return powell_singular(x)


@listed(up_to(10), 7.08765e-5)
def penalty_1(x):
    return np.hstack([1e-5**0.5 * (x - 1), np.sum(x**2) - 0.25])


@listed(np.full(10, 0.5), 2.93660e-4)
def penalty_2(x):
    grown, goal = np.exp(x / 10), np.exp(up_to(10) / 10)
    weak = np.hstack([grown[1:] + grown[:-1] - goal[1:] - goal[:-1], grown[1:] - np.exp(-0.1)])
    return np.hstack([x[0] - 0.2, 1e-5**0.5 * weak, np.sum(up_to(10)[::-1] * x**2) - 1])


@listed(1 - up_to(10) / 10, 0)
def variably_dimensioned(x):
    moment = np.sum(up_to(10) * (x - 1))
    return np.hstack([x - 1, moment, moment**2])


# The local minimum is not in the paper, but it is the one that lies downhill from the start.
@listed(np.full(10, 0.1), 0, 2.79506e-5)
def trigonometric(x):
    return 10 - np.sum(np.cos(x)) + up_to(10) * (1 - np.cos(x)) - np.sin(x)


@listed(np.full(10, 0.5), 0)
def brown_almost_linear(x):
    return np.hstack([x[:-1] + np.sum(x) - 11, np.prod(x) - 1])


SPACING = 1 / 11
GRID = SPACING * up_to(10)
BELOW, ABOVE = np.eye(10, k=-1), np.eye(10, k=1)


@listed(GRID * (GRID - 1), 0)
def discrete_boundary_value(x):
    return 2 * x - (BELOW + ABOVE) @ x + SPACING**2 * (x + GRID + 1) ** 3 / 2


@listed(GRID * (GRID - 1), 0)
def discrete_integral_equation(x):
    green = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return x + SPACING / 2 * (green @ (x + GRID + 1) ** 3)


@listed(-np.ones(10), 0)
def broyden_tridiagonal(x):
    return (3 - 2 * x) * x - (BELOW + 2 * ABOVE) @ x + 1


# The local minimum is not in the paper. A long first step can reach it.
@listed(-np.ones(10), 0, 3.05728)
def broyden_banded(x):
    band = ABOVE + np.tri(10, k=-1) - np.tri(10, k=-6)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


ROWS = 20


@listed(np.ones(10), ROWS - 10)
def linear_full_rank(x):
    return (np.eye(ROWS, 10) - 2 / ROWS) @ x - 1


@listed(np.ones(10), ROWS * (ROWS - 1) / (4 * ROWS + 2))
def linear_rank_1(x):
    return up_to(ROWS) * np.sum(up_to(10) * x) - 1


@listed(np.ones(10), (ROWS**2 + 3 * ROWS - 6) / (4 * ROWS - 6))
def linear_rank_1_with_zeros(x):
    return np.r_[0, up_to(ROWS - 2), 0] * np.sum(up_to(10)[1:-1] * x[1:-1]) - 1


@listed(up_to(8) / 9, 3.51687e-3)
def chebyquad(x):
    previous, chebyshev, misses = 1, 2 * x - 1, []
    for degree in range(1, 9):
        integral = 0 if degree % 2 else 1 / (1 - degree**2)
        misses.append(np.mean(chebyshev) - integral)
        previous, chebyshev = chebyshev, 2 * (2 * x - 1) * chebyshev - previous
    return np.array(misses)
