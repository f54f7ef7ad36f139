"""The checks of labels and slices. They rely on the model, so other faults can mask theirs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from .._cleaning.class_noise.prior import NoiseKind
from .._explainer import InfluenceExplainer
from .._explainer.view import ExplainerView
from .._utils.typing import Data, Estimator, Frame, IndexArray
from .repair import repair_cells
from .trusted_targets import add_trusted_target_flags

# Heuristics: a flagged target is gross if its residual exceeds this multiple of the median one. If
# more than this fraction of the rows are gross, they may form a slice, and are left as they are.
_GROSS_RESIDUAL_RATIO = 30
_MAX_GROSS_FRACTION = 0.02


def fit_explainer(estimator: Estimator, X: Data, y: Data, n_jobs: int | None) -> Any:
    """Fit an explainer. Both methods compute exact refits, but "auto" needs a convex model."""
    explainer = InfluenceExplainer(estimator, n_jobs=n_jobs, random_state=0)
    try:
        return explainer.fit(X, y)
    except (TypeError, ValueError):
        explainer.set_params(method="refit")
    # An error of the estimator or the data is raised again here.
    return explainer.fit(X, y)


@dataclass(frozen=True, eq=False)
class ModelChecks:
    """Training data in which some faults may be repaired, and the checks that run on it."""

    estimator: Estimator
    X: Data
    y: Data
    n_jobs: int | None
    # The explainer of X and y, or None if it is not fitted yet.
    fitted_explainer: Any
    # The rows in which an estimate replaces a lost value. A correct label can contradict it.
    estimated_rows: IndexArray

    @cached_property
    def explainer(self) -> Any:
        if self.fitted_explainer is not None:
            return self.fitted_explainer
        # A frozen model describes the data as it was, so its settings are fitted anew.
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        estimator = self.estimator.estimator if is_frozen else self.estimator
        return fit_explainer(estimator, self.X, self.y, self.n_jobs)

    @property
    def is_repaired(self) -> bool:
        return self.fitted_explainer is None

    def with_repaired_cells(self, cells: Frame) -> "ModelChecks":
        is_lost = cells["kind"].isin(["sentinel", "inconsistent"]).to_numpy()
        return replace(
            self,
            X=repair_cells(self.X, cells),
            fitted_explainer=None,
            estimated_rows=cells["position"].to_numpy()[is_lost],
        )

    def with_repaired_targets(self, issues: Frame | None) -> "ModelChecks":
        """Replace a few gross numeric targets by predictions: any slice with one is harmful."""
        if issues is None or ExplainerView(self.explainer).is_classifier:
            return self
        issues = issues.iloc[np.argsort(issues["position"].to_numpy())]
        given, predicted = (
            np.array(issues[name].tolist(), float) for name in ("label", "alternative")
        )
        residuals = np.abs(given - predicted)
        is_gross = residuals > _GROSS_RESIDUAL_RATIO * np.median(residuals, axis=0)
        is_gross = (is_gross.T & issues["is_issue"].to_numpy()).T
        if not 0 < is_gross.mean() <= _MAX_GROSS_FRACTION:
            return self
        y = np.where(is_gross, predicted, given).reshape(np.shape(self.y))
        if hasattr(self.y, "iloc"):
            # The sum has the index and names of self.y; metadata is aligned on that index.
            y = 0.0 * self.y + y
        return replace(self, y=y, fitted_explainer=None)

    def find_label_issues(self, noise: NoiseKind, trusted_rows: tuple[Data, Data] | None) -> Frame:
        issues = self.explainer.label_issues(noise=noise)
        if trusted_rows is not None and not ExplainerView(self.explainer).is_classifier:
            issues = add_trusted_target_flags(issues, self.explainer.estimator_, *trusted_rows)
        is_estimated = np.isin(issues["position"], self.estimated_rows)
        return issues.assign(is_issue=issues["is_issue"].to_numpy() & ~is_estimated)

    def find_slices(self, trusted_rows: tuple[Data, Data], metadata: Data) -> Frame:
        """Return the confirmed slices that keep half their gain without the estimated rows."""
        slices = self.explainer.find_harmful_slices(*trusted_rows, metadata=metadata)
        if slices.empty or not len(self.estimated_rows):
            return slices
        groups = [np.setdiff1d(rows, self.estimated_rows) for rows in slices["rows"]]
        changes = self.explainer.explain_groups(*trusted_rows, groups, reduce="mean")
        return slices[changes <= slices["change_if_removed"] / 2].reset_index(drop=True)
