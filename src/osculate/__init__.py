"""Second-order optimizers that need no tuning and give an honest verdict."""

from osculate import methods
from osculate.api.minimize import minimize
from osculate.api.results import Result
from osculate.core.reasons import Reason

__version__ = "0.1.0"
__all__ = ["Reason", "Result", "methods", "minimize"]
