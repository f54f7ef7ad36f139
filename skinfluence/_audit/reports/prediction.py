"""`PredictionReport`: one prediction, and the training rows behind it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._utils.row_display import format_plain_text, get_row_values
from ..._utils.typing import Data, Frame, IndexArray
from .base import HTMLReport

# Heuristic limits on the table of values.
_MAX_COLUMN_COUNT = 200
_MAX_VALUE_LENGTH = 600


class ValueTable(NamedTuple):
    """The formatted values of the explained row, followed by those of the training rows."""

    column_names: list[Any]
    # One list per column, with one text per row.
    texts: list[list[str]]
    omitted_column_count: int


@dataclass(frozen=True, eq=False)
class PredictionReport(HTMLReport):
    """One prediction, and the training rows whose removal would change it most.

    `InfluenceExplainer.create_report` returns it. It displays in a notebook, and `to_html` writes
    it to a file. Both show training rows.

    Attributes
    ----------
    row_name : object
        The index label of the explained row, or None.
    prediction : object
        The predicted class or target.
    label : object
        The row's true label, or None.
    probability : float
        The probability of the class that `influences` refer to, or None if there is none.
    influences : DataFrame
        The table of `InfluenceExplainer.top_influences` for the prediction.
    quantity : str
        The name of what those influences change.
    train_row_names : list of str
        The names under which their rows are shown.
    train_count : int
        The number of training rows.
    fixed_steps : list of str
        The steps and settings that the refits hold fixed.
    values : ValueTable
        The rows' values, as they are shown.

    See Also
    --------
    InfluenceExplainer.create_report : Create a report on one prediction.
    AuditReport : The report on a training set.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skinfluence import InfluenceExplainer
    >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
    >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
    >>> report = explainer.create_report([[5]], y=5)
    >>> round(float(report.prediction), 2), report.train_count
    (9.0, 5)
    """

    template_name = "prediction.html"

    row_name: Any
    prediction: Any
    label: Any
    probability: float | None
    influences: Frame = field(repr=False)
    quantity: str
    train_row_names: list[str] = field(repr=False)
    train_count: int
    fixed_steps: list[str]
    values: ValueTable = field(repr=False)

    @property
    def title(self) -> str:
        """The heading of the report."""
        suffix = "" if self.row_name is None else f" for row {self.row_name}"
        return f"The training rows behind the prediction{suffix}"

    def describe_effect(self, change_if_removed: float) -> str:
        """Say what a training row with this change does to the prediction while it is present."""
        if change_if_removed == 0:
            return "has no effect"
        if "output_class" not in self.influences:
            return "raises the prediction" if change_if_removed < 0 else "lowers the prediction"
        is_predicted_class = self.influences["output_class"].iloc[0] == self.prediction
        is_supporting = (change_if_removed < 0) == is_predicted_class
        return "supports the prediction" if is_supporting else "opposes the prediction"


def build_value_table(X: Data, X_train: Data, row_indices: IndexArray) -> ValueTable:
    """Format the one row of `X`, and `row_indices` of `X_train`. Both have the same columns.

    Of a sparse matrix, only the columns that are nonzero in one of those rows are shown.
    """
    column_names = list(getattr(X_train, "columns", getattr(X, "columns", ())))
    # A column transformer accepts a frame with other columns, or in another order.
    if hasattr(X, "columns") and hasattr(X_train, "columns"):
        value_by_name = dict(zip(X.columns, get_row_values(X, 0), strict=True))
        explained_values = [value_by_name.get(name, "") for name in column_names]
    else:
        explained_values = get_row_values(X, 0)
    rows = [explained_values, *(get_row_values(X_train, index) for index in row_indices.tolist())]
    columns = list(zip(*rows, strict=True))
    column_names = column_names or (["value"] if len(columns) == 1 else list(range(len(columns))))
    column_indices = range(len(columns))
    shown_indices = [
        index for index in column_indices if not sparse.issparse(X_train) or np.any(columns[index])
    ]
    return ValueTable(
        [column_names[index] for index in shown_indices[:_MAX_COLUMN_COUNT]],
        [
            [format_plain_text(value, _MAX_VALUE_LENGTH) for value in columns[index]]
            for index in shown_indices[:_MAX_COLUMN_COUNT]
        ],
        max(0, len(shown_indices) - _MAX_COLUMN_COUNT),
    )
