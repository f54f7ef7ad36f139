"""The explainer method that builds a report on one prediction."""

from copy import deepcopy

import numpy as np

from .._audit.reports.prediction import PredictionReport, build_value_table
from .._utils.indexing import get_pandas_index
from .._utils.row_display import format_row_names
from .._utils.typing import Data
from .influence import InfluenceMixin
from .view import ExplainerView

_REPORTED_ROW_COUNT = 10


class ReportMixin(InfluenceMixin):
    def create_report(self, X: Data, y: Data = None) -> PredictionReport:
        """Report on one prediction, for a reader without Python.

        The report shows the prediction, and the ten training rows whose removal would change it
        most, with their values. For a classifier with ``predict_proba``, the changes are in the
        probability of ``classes_[1]``, or of the predicted class if there are more than two.

        Parameters
        ----------
        X : array-like
            One row, such as ``X_test.iloc[[0]]``.
        y : array-like or scalar, default=None
            Its true label or target. It is shown, and changes no number.

        Returns
        -------
        PredictionReport
            It displays in a notebook, and ``to_html(path)`` writes it to a file. Both contain
            training rows.

        See Also
        --------
        top_influences : The same rows as a table.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> report = explainer.create_report([[5]])
        >>> round(float(report.prediction), 2)
        9.0
        >>> int(report.influences["position"].iloc[0])
        4
        """
        if isinstance(X, str):
            raise ValueError("X must be one row. Pass a single text as a list: [text].")
        if y is not None and np.size(y) != 1:
            raise ValueError(f"y must be the one label of the row in X; got {np.size(y)} values.")
        backend = self._get_backend()
        influences, quantity = ExplainerView(self).explain_single_prediction(X, _REPORTED_ROW_COUNT)
        probability = None
        if influences["quantity"].iloc[0] == "predict_proba":
            class_index = list(backend.estimator.classes_).index(influences["output_class"].iloc[0])
            probability = float(backend.estimator.predict_proba(deepcopy(X))[0, class_index])
        positions = influences["position"].to_numpy()
        index = get_pandas_index(X, None)
        return PredictionReport(
            row_name=None if index is None else index[0],
            prediction=np.ravel(backend.estimator.predict(deepcopy(X)))[0],
            label=None if y is None else np.ravel(y)[0],
            probability=probability,
            influences=influences,
            quantity=quantity,
            train_row_names=format_row_names(backend.pandas_index, positions),
            train_count=backend.n_samples,
            fixed_steps=list(self.fixed_steps_),
            values=build_value_table(X, backend.X, positions),
        )
