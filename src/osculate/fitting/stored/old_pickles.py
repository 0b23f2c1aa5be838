"""`load_pickle`: open results that were pickled before they had a format version.

Those name internal classes. Each is read as a bare record, and migrated to format 1.
"""

import io
import math
import os
import pickle
from typing import IO, Any

import cloudpickle
import numpy as np

import osculate
from osculate.api.inverses import DenseInverse, inverse_from, plain_pairs
from osculate.arrays.space import Array
from osculate.fitting.fit import Fit
from osculate.fitting.stored.pickles import sealed, stored_formula, stored_x
from osculate.sensitivity.quality import witnesses


def load_pickle(file: IO[bytes] | str | os.PathLike[str]) -> Any:
    """Like `pickle.load`, for a file or a path, but it also opens results of Osculate 0.1.0.

    As with any pickle, open only files that you trust.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return load_pickle(opened)
    reader = _Reader(file)
    loaded = reader.load()
    for missing in reader.missing:  # Only a fit's model may be absent.
        raise missing.error
    return loaded


class _Record:
    """The attributes of an object whose class is gone."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __new__(cls, *arguments: Any) -> Any:
        return super().__new__(cls)


class _Formula(_Record):
    pass


class _OnCopy(_Record):
    pass


class _Missing(_Record):
    """Stands for a function or a class that cannot be imported."""

    error: Exception

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(self)  # A bound method is pickled as an attribute of its object.


class _InverseHessian:
    """Turns into today's operator once its state is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        pairs = state["pairs"]
        inverse = inverse_from(plain_pairs(pairs.rows, pairs.stored, state["scale"]))
        vars(self).update(vars(inverse))
        self.__class__ = type(inverse)  # type: ignore[assignment]


class _DenseInverse(DenseInverse):
    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.__class__, self.is_operator = DenseInverse, self.ndim == 2  # type: ignore[assignment]


PUBLIC = ("Fit", "FitError", "Fits", "Reason", "Result")
REPLACED = {
    "Formula": _Formula,
    "_OnCopy": _OnCopy,
    "InverseHessian": _InverseHessian,
    "DenseInverse": _DenseInverse,
}
LOSSES = ("linear", "soft_l1", "huber", "cauchy", "arctan", "poisson")  # In that release's order.


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.missing: set[type[_Missing]] = set()

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("osculate.") and not module.startswith("osculate.torch"):
            if name in PUBLIC:
                return getattr(osculate, name)
            return self._fit if name == "_restore" else REPLACED.get(name, _Record)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            self.missing.add(missing := type(name, (_Missing,), {"error": error}))
            return missing

    def _fit(self, entries: dict[str, Any], attributes: dict[str, Any]) -> Fit:
        dof, task = entries["dof"], attributes.get("task")
        variance = entries["chi_squared"] / dof if dof > 0 else math.inf
        variance = 1.0 if entries["absolute_sigma"] else variance
        # The factor was not stored, so bands start from the covariance.
        uncertainty = {"r_factor": None, "cutoff": math.inf if entries["undetermined"] else 0.0}
        fit = Fit()
        fit.__setstate__(
            {
                "format_version": 1,
                "entries": entries,
                "full_output": attributes["unpacked"][2:],
                "uncertainty": uncertainty | {"variance": variance, "cost_variance": variance},
                "witnesses": witnesses(task.residuals.target).copy() if task else np.empty(0),
                "problem": self._problem(task) if task else {"model": {"python": ""}},
            }
        )
        return fit

    def _problem(self, task: Any) -> dict[str, Any]:
        curve, loss = task.residuals.model, getattr(task, "loss", None)
        writes_to_x = isinstance(curve.model, _OnCopy)
        model = curve.model.model if writes_to_x else curve.model
        kind = loss.kind if loss else 0
        start, lower, upper, scale = task.setup
        x: Array = curve.x
        return {
            "model": stored_formula(model) if isinstance(model, _Formula) else self._sealed(model),
            "x": stored_x(x) if type(x) is np.ndarray else self._sealed(x),
            "writes_to_x": writes_to_x,
            "y": task.residuals.target,
            "shape": curve.shape,
            "axes": (),
            "is_complex": curve.is_complex,
            "weight": task.residuals.weight,
            "loss": LOSSES[kind] if isinstance(kind, int) else self._sealed(kind),
            "loss_scale": loss.scale if loss else 1.0,
            "was_traced": isinstance(model, _Formula) and not curve.is_complex,
            "scheme": getattr(task, "scheme", "2-point"),
            "diff_step": getattr(task, "relative_step", None),
        } | {"start": start, "lower": lower, "upper": upper, "scale": scale}

    def _sealed(self, item: Any) -> dict[str, Any]:
        """Seal an object of the caller's, or else the reason why a part of it is missing."""
        finder = _MissingFinder()
        finder.dump(item)
        self.missing -= finder.found
        if finder.found:
            return {"python": "", "cause": str(finder.found.pop().error)}
        return sealed(item)


class _MissingFinder(cloudpickle.Pickler):
    """Walks through an object, as only a pickler can."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: set[type[_Missing]] = set()

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, type) and issubclass(item, _Missing):
            self.found.add(item)
            return 0
        return None
