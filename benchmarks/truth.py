"""Ground truth from scikit-learn's refits. Nothing here uses skinfluence or is timed."""

import sys
from copy import deepcopy
from pathlib import Path

import data
import numpy as np
import sklearn
from joblib import Memory
from sklearn.base import clone
from sklearn.svm import LinearSVC

# Share the tests' definitions of the solver tolerances and of the per-row loss.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reference import clone_with_tight_tolerance, compute_row_losses

_disk_cache = Memory(data.CACHE_DIRECTORY / f"scikit-learn-{sklearn.__version__}", verbose=0)


@_disk_cache.cache
def _fit_without_rows(model, X, y, dropped_indices):
    if not dropped_indices:
        return clone(model).fit(X, y)
    kept_indices = np.setdiff1d(np.arange(len(y)), dropped_indices)
    return deepcopy(_fit_without_rows(model, X, y, [])).fit(X[kept_indices], y[kept_indices])


def refit_with_sklearn(model, X, y, dropped_indices=()):
    """Fit to a tight tolerance without the rows `dropped_indices`. The fit is cached on disk."""
    model = clone_with_tight_tolerance(model, X)
    # The tests' solver settings would take hours at these sizes.
    if isinstance(model, LinearSVC):
        model.set_params(dual=False)
    if getattr(model, "solver", None) == "newton-cg":
        model.set_params(tol=1e-10)
    return _fit_without_rows(model, X, y, np.ravel(dropped_indices).tolist())


def compute_refit_loss_changes(model, X, y, X_test, y_test, groups):
    """Return each test row's loss change on removing each row or group, (n_test, n_groups)."""
    baseline_losses, *refit_losses = (
        compute_row_losses(refit_with_sklearn(model, X, y, row_indices), X_test, y_test)
        for row_indices in ((), *groups)
    )
    return np.column_stack(refit_losses) - baseline_losses[:, None]


def sample_rows_by_loss(model, X, y, sample_count):
    """Sample training rows with replacement, favouring high losses, which change the fit most.

    The sampling probability is the heuristic ``p = 0.8 loss / sum(loss) + 0.2 / n``. Return the row
    indices and the scale factors ``p ** -0.5``, which remove the sampling bias from a sum of
    squares, up to a constant factor.
    """
    losses = compute_row_losses(refit_with_sklearn(model, X, y), X, y)
    sampling_proba = 0.8 * losses / losses.sum() + 0.2 / len(y)
    row_indices = np.random.default_rng(0).choice(len(y), sample_count, p=sampling_proba)
    return row_indices, sampling_proba[row_indices] ** -0.5
