"""Second-order optimizers for PyTorch, on the same core as `osculate.minimize`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "osculate.torch needs PyTorch: pip install torch", name="torch"
    ) from error

from osculate.torch.hessian_free import HessianFree
from osculate.torch.levenberg_marquardt import LevenbergMarquardt
from osculate.torch.quasi_newton import BFGS, LBFGS, ConjugateGradient
from osculate.torch.status import Status

__all__ = ["BFGS", "LBFGS", "ConjugateGradient", "HessianFree", "LevenbergMarquardt", "Status"]
