"""Second-order optimizers that need no tuning and give an honest verdict."""

from typing import TYPE_CHECKING, Any

from osculate import methods
from osculate.api.checking import check_derivatives
from osculate.api.least_squares import least_squares
from osculate.api.minimize import minimize
from osculate.api.results import Result
from osculate.core.reasons import Reason
from osculate.fitting.curve_fit import curve_fit
from osculate.fitting.fit import Fit, FitError
from osculate.fitting.fit_many import Fits, fit_many

if TYPE_CHECKING:
    from osculate.fitting.run_plots import plot_convergence, plot_paths

__version__ = "0.1.0"
__all__ = [
    "Fit",
    "FitError",
    "Fits",
    "Reason",
    "Result",
    "check_derivatives",
    "curve_fit",
    "fit_many",
    "least_squares",
    "methods",
    "minimize",
    "plot_convergence",
    "plot_paths",
]


def __getattr__(name: str) -> Any:
    """Load the plots when they are first asked for."""
    if name not in ("plot_convergence", "plot_paths"):
        raise AttributeError(f"module 'osculate' has no attribute {name!r}")
    from osculate.fitting import run_plots

    return getattr(run_plots, name)
