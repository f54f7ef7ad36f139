"""Select the test rows on which the findings are measured."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._audit.cells.feature_issues import find_feature_issues
from .._explainer.view import ExplainerView
from .._sklearn.inputs import count_rows, take_rows
from .._utils.typing import Data, Frame, IndexArray
from .outcomes import Outcome, run_step

_NO_TEST_ROWS = "Slices and changes in loss need trusted test rows. Pass X_test and y_test."
# Heuristic: with fewer test rows, a bootstrap interval is much too narrow.
_MIN_TEST_ROWS = 20
# The smallest gain that counts as harm, as a share of the test loss. Without it, a few unusual but
# correct rows are often significant, since their effect varies little between test rows.
MIN_RELATIVE_GAIN = 0.005


class Comparison(NamedTuple):
    """The test rows without a copy in the training set, and the model's mean loss on them."""

    X: Data
    y: Data
    mean_loss: float
    # X and y of all test rows, including those with a copy.
    all_rows: tuple[Data, Data]


def select_test_rows(
    view: ExplainerView, X_test: Data, y_test: Data, duplicates: Outcome, cells: Outcome
) -> tuple[Outcome, tuple[Data, Data] | None]:
    """Return the `Comparison`, and X and y of those of its rows that have no suspect cell.

    The checks of labels and slices use the latter, since one extreme cell can dominate the loss.
    """
    comparison = _exclude_copies(view, X_test, y_test, duplicates)
    if (test_rows := comparison.result) is None:
        return comparison, None
    test_cells = run_step(partial(find_feature_issues, test_rows.X)).result
    if test_cells is None or test_cells.empty:
        return comparison, (test_rows.X, test_rows.y)
    row_count = count_rows(test_rows.y)
    kept_indices = np.setdiff1d(np.arange(row_count), test_cells["position"])
    X_kept, y_kept = (take_rows(data, kept_indices) for data in (test_rows.X, test_rows.y))
    consequence = "They count in every change in loss, and can distort it."
    if run_step(partial(_is_fault_shared, view, test_rows, kept_indices, cells.result)).result:
        mean_loss = view.compute_mean_loss(X_kept, y_kept)
        test_rows = test_rows._replace(X=X_kept, y=y_kept, mean_loss=mean_loss)
        consequence = "They are left out, since they hide the harm of such cells in training."
    message = (
        f"Test rows have suspect cells: {row_count - len(kept_indices):,} of {row_count:,}. "
        f"{consequence} find_feature_issues(X_test) lists them."
    )
    return Outcome(test_rows, (*comparison.notes, message)), (X_kept, y_kept)


def _is_fault_shared(
    view: ExplainerView, test_rows: Comparison, kept_indices: IndexArray, cells: Frame | None
) -> bool:
    """Return True if suspect test rows cancel most of the gain from dropping suspect training rows.

    A model that has never seen a code such as -999 predicts wildly for a test row that has it.
    """
    if cells is None or cells.empty or len(kept_indices) < _MIN_TEST_ROWS:
        return False
    changes = view.compute_removal_loss_changes(
        test_rows.X, test_rows.y, np.unique(cells["position"])
    )
    kept_change = changes[kept_indices].mean()
    return (
        kept_change < -MIN_RELATIVE_GAIN * test_rows.mean_loss and changes.mean() > kept_change / 2
    )


def _exclude_copies(
    view: ExplainerView, X_test: Data, y_test: Data, duplicates: Outcome
) -> Outcome:
    """Leave out the test rows with a copy in training, whose loss rewards memorising them."""
    if y_test is None:
        return Outcome(None, (_NO_TEST_ROWS,))
    is_copy = np.zeros(count_rows(y_test), bool)
    if (pairs := duplicates.result) is not None:
        is_copy[pairs["other_position"][pairs["other_split"].to_numpy() == "test"]] = True
    if np.sum(~is_copy) < _MIN_TEST_ROWS:
        message = (
            f"Slices and changes in loss need at least {_MIN_TEST_ROWS} test rows without a copy "
            f"in the training set, and there are {np.sum(~is_copy)} of {len(is_copy)}. Pass other "
            "test rows. If equal rows are independent, use top_groups and find_harmful_slices."
        )
        return Outcome(None, (message,))

    def select_rows(is_selected: np.ndarray) -> Comparison:
        X, y = (take_rows(data, np.flatnonzero(is_selected)) for data in (X_test, y_test))
        return Comparison(X, y, view.compute_mean_loss(X, y), (X_test, y_test))

    comparison = select_rows(~is_copy)
    if pairs is None:
        return Outcome(comparison, ("The test rows could not be checked for copies.",))
    if not is_copy.any():
        return Outcome(comparison)
    message = (
        f"Test rows with a copy in the training set are left out: {is_copy.sum():,} of "
        f"{len(is_copy):,}. Their mean loss is {select_rows(is_copy).mean_loss:.3g}, against "
        f"{comparison.mean_loss:.3g} for the others."
    )
    return Outcome(comparison, (message,))
