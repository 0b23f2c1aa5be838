"""Fit a logistic regression to unscaled real data with every method, beside SciPy's.

The data are the Wisconsin breast cancer measurements (Wolberg, Street and Mangasarian), as
scikit-learn ships them. Their columns range from 0.001 to 4,000.
"""

import time
import warnings

import numpy as np
import scipy.optimize
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import osculate

FEATURES, LABELS = load_breast_cancer(return_X_y=True)
DESIGN = np.column_stack([FEATURES, np.ones(len(FEATURES))])
WITH_HESSIAN = ("newton", "trust-region", "levenberg-marquardt", "hessian-free", "trust-exact")
METHODS = {
    osculate: (*WITH_HESSIAN[:4], "bfgs", "lbfgs", "cg", "gradient-descent"),
    scipy.optimize: ("trust-exact", "BFGS", "L-BFGS-B", "CG"),
}


def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
    scores = DESIGN @ weights
    value = np.sum(np.logaddexp(0, scores) - LABELS * scores) + 0.5 * weights @ weights
    return value, DESIGN.T @ (expit(scores) - LABELS) + weights


def hessian(weights: np.ndarray) -> np.ndarray:
    chances = expit(DESIGN @ weights)
    return (DESIGN.T * (chances * (1 - chances))) @ DESIGN + np.eye(len(weights))


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{'':9}{'method':21}{'loss':>13}{'iterations':>12}{'calls':>7}{'ms':>8}  verdict")
    for library, methods in METHODS.items():
        for method in methods:
            given = {"jac": True, "hess": hessian if method in WITH_HESSIAN else None}
            for _ in range(2):  # The first run may compile.
                begun = time.perf_counter()
                result = library.minimize(loss, np.zeros(DESIGN.shape[1]), (), method, **given)
                elapsed = 1e3 * (time.perf_counter() - begun)
            verdict = result.get("reason", "success" if result.success else "failure")
            print(
                f"{library.__name__.split('.')[0]:9}{method:21}{result.fun:13.8f}"
                f"{result.nit:12}{result.nfev:7}{elapsed:8.1f}  {verdict}"
            )


if __name__ == "__main__":
    main()
