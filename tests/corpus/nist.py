"""NIST's 27 certified nonlinear regressions. nist.ini holds the numbers, with their credit."""

from collections.abc import Callable
from configparser import ConfigParser
from pathlib import Path
from typing import NamedTuple

import numpy as np


def rise(x, top, rate):
    return top * (1 - np.exp(-rate * x))


def damped_reciprocal(x, rate, offset, slope):
    return np.exp(-rate * x) / (offset + slope * x)


def three_decays(x, a1, k1, a2, k2, a3, k3):
    return a1 * np.exp(-k1 * x) + a2 * np.exp(-k2 * x) + a3 * np.exp(-k3 * x)


def two_peaks_on_a_decay(x, a, rate, height1, centre1, width1, height2, centre2, width2):
    first, second = (x - centre1) / width1, (x - centre2) / width2
    return a * np.exp(-rate * x) + height1 * np.exp(-(first**2)) + height2 * np.exp(-(second**2))


def ratio_of_quadratics(x, p0, p1, p2, q1, q2):
    return (p0 + x * (p1 + x * p2)) / (1 + x * (q1 + x * q2))


def ratio_of_cubics(x, p0, p1, p2, p3, q1, q2, q3):
    return (p0 + x * (p1 + x * (p2 + x * p3))) / (1 + x * (q1 + x * (q2 + x * q3)))


def three_cycles(month, mean, c0, s0, period1, c1, s1, period2, c2, s2):
    def cycle(period, cosine, sine):
        angle = 2 * np.pi * month / period
        return cosine * np.cos(angle) + sine * np.sin(angle)

    return mean + cycle(12, c0, s0) + cycle(period1, c1, s1) + cycle(period2, c2, s2)


MODELS = {
    "Bennett5": lambda x, a, shift, root: a / (x + shift) ** (1 / root),
    "BoxBOD": rise,
    "Chwirut1": damped_reciprocal,
    "Chwirut2": damped_reciprocal,
    "DanWood": lambda x, a, power: a * x**power,
    "ENSO": three_cycles,
    "Eckerle4": lambda x, a, width, centre: a * np.exp(-(((x - centre) / width) ** 2) / 2) / width,
    "Gauss1": two_peaks_on_a_decay,
    "Gauss2": two_peaks_on_a_decay,
    "Gauss3": two_peaks_on_a_decay,
    "Hahn1": ratio_of_cubics,
    "Kirby2": ratio_of_quadratics,
    "Lanczos1": three_decays,
    "Lanczos2": three_decays,
    "Lanczos3": three_decays,
    "MGH09": lambda x, a, p1, q1, q0: a * x * (x + p1) / (x * (x + q1) + q0),
    "MGH10": lambda x, a, energy, shift: a * np.exp(energy / (x + shift)),
    "MGH17": lambda x, c, a1, a2, k1, k2: c + a1 * np.exp(-k1 * x) + a2 * np.exp(-k2 * x),
    "Misra1a": rise,
    "Misra1b": lambda x, top, rate: top * (1 - 1 / (1 + rate * x / 2) ** 2),
    "Misra1c": lambda x, top, rate: top * (1 - 1 / np.sqrt(1 + 2 * rate * x)),
    "Misra1d": lambda x, top, rate: top * rate * x / (1 + rate * x),
    "Nelson": lambda x, c, a, rate: c - a * x[0] * np.exp(-rate * x[1]),
    "Rat42": lambda x, top, lag, rate: top / (1 + np.exp(lag - rate * x)),
    "Rat43": lambda x, top, lag, rate, root: top * (1 + np.exp(lag - rate * x)) ** (-1 / root),
    "Roszman1": lambda x, c, slope, w, pole: c - slope * x - np.arctan(w / (x - pole)) / np.pi,
    "Thurber": ratio_of_cubics,
}


class Regression(NamedTuple):
    model: Callable
    x: np.ndarray
    y: np.ndarray
    starts: dict[str, np.ndarray]
    values: np.ndarray
    errors: np.ndarray
    squares: float


def _regression(name, section):
    rows = {key: np.array(text.split(), float) for key, text in section.items()}
    x, y = rows["x"], rows["y"]
    if name == "Nelson":  # It has two predictors, and its model is for log y.
        x, y = np.array([x, rows["x2"]]), np.log(y)
    starts = {"far": rows["start1"], "near": rows["start2"]}
    certified = rows["values"], rows["errors"], rows["squares"].item()
    return Regression(MODELS[name], x, y, starts, *certified)


_file = ConfigParser()
_file.read_string(Path(__file__).with_suffix(".ini").read_text())
REGRESSIONS = {name: _regression(name, _file[name]) for name in MODELS}
