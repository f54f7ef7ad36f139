"""
Tuning LiSSA
============

Tune LiSSA with a plain grid search, and compare with its default. Saves tune_lissa.png.
"""

import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.preprocessing import scale

from skinfluence import InfluenceExplainer, LiSSA, fidelity_score

X, y = load_breast_cancer(return_X_y=True)
X = scale(X)
explainer = InfluenceExplainer(LogisticRegression(C=0.01), solver=LiSSA(), random_state=0)
param_grid = {
    "solver__depth": [10, 30, 100, 300, 1000],
    "solver__scale": [0.1, 2, 10],
    "solver__repeats": [1, 10],
}
splitter = ShuffleSplit(1, test_size=20, random_state=0)
train_indices, test_indices = next(splitter.split(X))

# The explainer's score is the model's, minus LiSSA's error in excess of its tol. Settings that
# diverge score -inf, and poor ones stop before converging; both emit warnings.
warnings.simplefilter("ignore")
search = GridSearchCV(explainer, param_grid, cv=splitter, refit=False).fit(X, y)
finite_indices = np.flatnonzero(np.isfinite(search.cv_results_["mean_test_score"]))
candidate_params = search.cv_results_["params"]
n_diverged = len(candidate_params) - len(finite_indices)
print(f"{n_diverged} of {len(candidate_params)} settings diverged.")


def measure_fidelity_and_time(params):
    """Time `explain` alone: the search's own times include the reference solve."""
    explainer.set_params(solver=LiSSA(), **params).fit(X[train_indices], y[train_indices])
    start = time.perf_counter()
    explainer.explain(X[test_indices], y[test_indices])
    seconds = time.perf_counter() - start
    solver_params = {
        name: getattr(explainer.solver, name) for name in ("depth", "scale", "repeats")
    }
    return solver_params | {
        "fidelity": fidelity_score(explainer, X[test_indices], y[test_indices]),
        "seconds": seconds,
    }


results = pd.DataFrame(
    [measure_fidelity_and_time(candidate_params[i]) for i in finite_indices], finite_indices
)
best_result = results.loc[search.best_index_]
default_result = pd.Series(measure_fidelity_and_time({}))
print(pd.DataFrame({"the grid's winner": best_result, "LiSSA()": default_result}).T.to_string())

figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
for (lissa_scale, repeats), runs in results.groupby(["scale", "repeats"]):
    ax.plot(
        runs["seconds"], runs["fidelity"], "o-", label=f"scale {lissa_scale:g}, repeats {repeats}"
    )
ax.scatter(
    *best_result[["seconds", "fidelity"]], s=220, fc="none", ec="k", label="the grid's winner"
)
ax.scatter(*default_result[["seconds", "fidelity"]], s=220, c="k", marker="*", label="LiSSA()")
ax.axhline(0.99, color="gray", linestyle="--")
ax.set(xscale="log", yscale="logit", xlabel="Seconds to explain 20 test rows", ylabel="Fidelity")
ticks = [0.5, 0.9, 0.99, 0.999, 0.9999]
ax.set_yticks(ticks, list(map(str, ticks)))
ax.tick_params(axis="y", which="minor", labelleft=False)
ax.set_title("LiSSA at depths 10 to 1,000, and with its default settings")
ax.legend()
figure.savefig("tune_lissa.png")
print("Saved tune_lissa.png")
