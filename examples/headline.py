"""Draw docs/images/headline.png: a fit with no start given, and three methods on one valley."""

import sys

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from scipy.optimize import rosen

import osculate

t = np.linspace(0, 12, 70)
y = 3 * np.exp(-t / 4.5) * np.cos(1.9 * t + 0.4) + np.random.default_rng(3).normal(1, 0.22, 70)
fit = osculate.curve_fit("y ~ a*exp(-t/tau)*cos(w*t + p) + c", {"t": t, "y": y})
runs = [
    osculate.minimize(rosen, [-1.2, 1], method=method, history=True)
    for method in ("newton", "bfgs", "lbfgs")
]

figure, axes = plt.subplot_mosaic(
    [["fit", "paths"], ["residuals", "paths"]],
    figsize=(10.5, 4.2),
    height_ratios=[3.5, 1],
    width_ratios=[1.25, 1],
    layout="constrained",
)
axes["fit"].sharex(axes["residuals"])
axes["fit"].tick_params(labelbottom=False)
for ax in fit.plot([axes["fit"], axes["residuals"]]):
    ax.spines[["top", "right"]].set_visible(False)
axes["fit"].set_title(f"{fit.model_name}, with no start given", fontsize=11)
labelled = {f"{run.method}, {run.nit} iterations": run for run in runs}
osculate.plot_paths(rosen, labelled, axes["paths"]).legend(loc="upper center", edgecolor="none")
axes["paths"].set_title("Rosenbrock's valley, with no gradient given", fontsize=11)
path = sys.argv[1] if len(sys.argv) > 1 else "headline.png"
figure.savefig(path, dpi=130)
# A palette halves the size of the file.
Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)
