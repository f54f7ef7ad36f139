"""Measure what dropping a finding's rows does to the test loss, and whether that shows harm."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from .._explainer.view import ExplainerView
from .._utils.typing import Array
from .comparison import MIN_RELATIVE_GAIN, Comparison
from .findings import Finding

Status = Literal[
    "harmful",
    "harmful after repair",
    "no harm shown",
    "not measured",
    "not run",
    "inconclusive",
    "nothing found",
]

# With 39 random groups, a finding that beats all of them has the p-value 1/40, which is the level
# of one end of the interval.
_RANDOM_GROUP_COUNT = 39
_LEVEL = 1 / (_RANDOM_GROUP_COUNT + 1)
# The test of improbable labels has few counts and is one of three, so its level is lenient.
_EXCESS_LEVEL = 0.2
# The bootstrap's resamples, and the values that one batch of them may hold in memory.
_RESAMPLE_COUNT = 1999
_MAX_BATCH_VALUES = 2**20


class Effect(NamedTuple):
    """The change in the mean test loss, with its 95% interval; NaN if it is not measured."""

    status: Status
    change_if_removed: float = np.nan
    change_low: float = np.nan
    change_high: float = np.nan

    @property
    def is_harmful(self) -> bool:
        return self.status in ("harmful", "harmful after repair")


def measure_effect(view: ExplainerView, finding: Finding, test_rows: Comparison) -> Effect:
    """Refit without the finding's rows, and compare the losses of the test rows in pairs."""
    row_changes = view.compute_removal_loss_changes(test_rows.X, test_rows.y, finding.rows)
    if np.isnan(row_changes).any():
        return Effect("not measured")
    effect = Effect("no harm shown", row_changes.mean(), *_compute_interval(row_changes))
    if _is_harmful(view, finding, test_rows, effect):
        return effect._replace(status="harmful")
    return effect


def _is_harmful(
    view: ExplainerView, finding: Finding, test_rows: Comparison, effect: Effect
) -> bool:
    """Return True if dropping the rows gives a gain that dropping correct rows would not give."""
    if effect.change_if_removed >= -MIN_RELATIVE_GAIN * test_rows.mean_loss:
        return False
    if finding.kind == "slice":
        # It has passed its own tests, which allow for its search.
        return True
    if effect.change_high >= 0:
        return False
    # Where rows are equal by chance, the compared rows are the atypical ones, and dropping the
    # typical training rows helps only those.
    if (
        finding.is_about_copies
        and view.compute_removal_loss_changes(*test_rows.all_rows, finding.rows).mean() >= 0
    ):
        return False
    if (
        finding.kind == "labels"
        and view.is_classifier
        and not _has_excess_of_improbable_labels(view, finding, test_rows)
    ):
        return False
    p_value = view.compute_removal_p_value(
        test_rows.X, test_rows.y, finding.rows, effect.change_if_removed, _RANDOM_GROUP_COUNT
    )
    return p_value <= _LEVEL


def _has_excess_of_improbable_labels(
    view: ExplainerView, finding: Finding, test_rows: Comparison
) -> bool:
    """Return True if labels as improbable as the flagged ones are rarer among the trusted rows.

    Dropping improbable labels makes a classifier more confident, even if they are right. That
    lowers the loss of an underfitted model, or on a small test set. So Fisher's exact test compares
    the shares of rows whose loss under the refit reaches the flagged rows' median.
    """
    flagged_losses, test_losses = view.compute_refit_losses(test_rows.X, test_rows.y, finding.rows)
    threshold = np.median(flagged_losses)
    counts = np.array([np.sum(losses >= threshold) for losses in (flagged_losses, test_losses)])
    table = [counts, [view.n_train, len(test_losses)] - counts]
    return stats.fisher_exact(table, alternative="greater").pvalue <= _EXCESS_LEVEL


def _compute_interval(row_changes: Array) -> tuple[float, float]:
    """Return the percentile bootstrap's 95% interval of the mean of `row_changes`, (n_test,).

    A gross error often ruins a few predictions. Student's interval would then include zero,
    however large the gain.
    """
    result = stats.bootstrap(
        (row_changes,),
        np.mean,
        n_resamples=_RESAMPLE_COUNT,
        batch=max(1, _MAX_BATCH_VALUES // len(row_changes)),
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    return result.confidence_interval
