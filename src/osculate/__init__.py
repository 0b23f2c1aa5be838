"""Second-order optimizers that need no tuning and give an honest verdict."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from osculate import methods
    from osculate.api.checking import check_derivatives
    from osculate.api.least_squares import least_squares
    from osculate.api.minimize import minimize
    from osculate.api.results import Result
    from osculate.api.root import root
    from osculate.fitting.analysis.comparison import compare_fits
    from osculate.fitting.curve_fit import curve_fit
    from osculate.fitting.fit import Fit, FitError
    from osculate.fitting.likelihood import fit_likelihood
    from osculate.fitting.many.fit_many import fit_many
    from osculate.fitting.many.fits import Fits
    from osculate.fitting.stored.old_pickles import load_pickle
    from osculate.problems.reasons import Reason
    from osculate.reports.run_plots import plot_convergence, plot_paths

__version__ = "0.2.0"
__all__ = [
    "Fit",
    "FitError",
    "Fits",
    "Reason",
    "Result",
    "check_derivatives",
    "compare_fits",
    "curve_fit",
    "fit_likelihood",
    "fit_many",
    "least_squares",
    "load_pickle",
    "methods",
    "minimize",
    "plot_convergence",
    "plot_paths",
    "root",
]
# Each is imported at first use, which shortens the start of a program that needs few of them.
_HOMES = {
    "minimize": "api.minimize",
    "Result": "api.results",
    "root": "api.root",
    "Reason": "problems.reasons",
    "check_derivatives": "api.checking",
    "least_squares": "api.least_squares",
    "load_pickle": "fitting.stored.old_pickles",
    "curve_fit": "fitting.curve_fit",
    "fit_likelihood": "fitting.likelihood",
    "compare_fits": "fitting.analysis.comparison",
    **dict.fromkeys(("Fit", "FitError"), "fitting.fit"),
    "fit_many": "fitting.many.fit_many",
    "Fits": "fitting.many.fits",
    **dict.fromkeys(("plot_convergence", "plot_paths"), "reports.run_plots"),
}


def __getattr__(name: str) -> Any:
    if name == "methods":
        return import_module("osculate.methods")
    if name not in _HOMES:
        raise AttributeError(f"module 'osculate' has no attribute {name!r}")
    collects = gc.isenabled()
    gc.disable()  # Importing makes many objects, and no garbage.
    try:
        home = import_module(f"osculate.{_HOMES[name]}")
    finally:
        if collects:
            if not gc.get_freeze_count():  # This moves them to the oldest generation, unscanned.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
