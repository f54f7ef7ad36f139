"""Explainer methods that evaluate the training rows themselves, without a test set."""

from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from .._cleaning.annotator_effects import parse_annotator_ids
from .._cleaning.class_noise.prior import NoiseKind
from .._cleaning.detector import warn_if_weak_model
from .._queries import leave_one_out
from .._queries.diagnostics import compute_regression_diagnostics
from .._utils import tables
from .._utils.typing import Array, Data, Frame
from .estimator import BaseExplainer


class CleaningMixin(BaseExplainer):
    def loo_predict(self, method: str = "predict") -> Array | list[Array]:
        """Predict each training row with the model fitted on all the others.

        If `fit` was given groups, the row's whole group is left out, by an exact refit.

        Parameters
        ----------
        method : str, default="predict"
            "predict", "predict_proba", "predict_log_proba" or "decision_function".

        Returns
        -------
        ndarray
            The equivalent of ``cross_val_predict(..., cv=LeaveOneOut(), method=method)``.

        See Also
        --------
        self_influence : The change in each row's own loss if it is dropped.
        label_issues : Rank the training rows by the probability of a wrong label.

        References
        ----------
        Rahnama Rad and Maleki (2020), A scalable estimate of the out-of-sample prediction error via
        approximate leave-one-out cross-validation.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> round(float(explainer.loo_predict()[4]), 2)  # the given target is 9
        4.0
        """
        predictions, self._latest_estimate.error = self._get_backend().compute_loo_predictions(
            method
        )
        return predictions

    def label_issues(
        self,
        reviewed: Any = None,
        *,
        noise: NoiseKind = "any",
        influence: bool = False,
        annotators: Data = None,
    ) -> Frame:
        """Rank the training rows by the probability that their label or target is wrong.

        Parameters
        ----------
        reviewed : Series or dict, default=None
            Confirmed labels or targets of some rows, right or wrong: a Series under your
            index, or ``{position: label}``. They also update the scores of all other rows. A
            missing value means "unsure", and is skipped.
        noise : {"any", "random"}, default="any"
            "any" allows for errors that depend on the input, such as those of annotators and
            labelling rules. It also flags some correct labels, so review the flagged rows.
            "random" detects only errors that are independent of the input. Use it for labels
            that are outcomes, such as defaults or claims, where an improbable label is not an
            error. Ignored for numeric targets.
        influence : bool, default=False
            Whether to add ``loo_loss``, ``leverage`` and ``self_influence``, which measure each
            row's effect on the model. They change no flag, and can take many times as long.
        annotators : array-like of shape (n_train,), default=None
            The id of the person, model or rule that gave each row's label, in training order. A
            row's score rises if its annotator's other labels look wrong or were corrected, and
            falls if they look right. A missing id means "unknown", and leaves the score as it is.

        Returns
        -------
        DataFrame
            All rows, indexed like X, most suspect first. Columns: ``position``,
            ``label``, ``suggested``, ``alternative``, ``score`` (the probability that the
            label is wrong), ``is_issue`` and ``review_order`` (0 is the row to review next).
            With several labels per row, ``suspect_label`` names the one most likely to be wrong.

        Warns
        -----
        UserWarning
            If the features barely predict the labels, in which case a low number of flags does
            not show that the labels are correct.

        See Also
        --------
        find_label_issues : Find wrong labels from out-of-fold predictions.
        CleanedModel : Fit an estimator on cleaned labels.
        ReviewWidget : Review suspect labels in a notebook.

        References
        ----------
        Rahnama Rad and Maleki (2020), A scalable estimate of the out-of-sample prediction error via
        approximate leave-one-out cross-validation.

        Rousseeuw and Van Driessen (2006), Computing LTS regression for large data sets.

        Lipton, Elkan and Naryanaswamy (2014), Optimal thresholding of classifiers to maximize F1
        measure.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[i] for i in range(20)], [*range(19), 500]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> issues = explainer.label_issues()
        >>> issues.loc[issues["is_issue"], "position"].tolist()
        [19]
        >>> round(float(issues["suggested"].iloc[0]), 2)
        19.0
        """
        tables.import_optional_dependency("pandas")
        check_scalar(influence, "influence", (bool, np.bool_))
        backend = self._get_backend()
        state = self._get_state("label_issues(influence=True)") if influence else None
        annotator_ids = parse_annotator_ids(
            annotators, backend.n_samples, backend.pandas_index, backend.sample_weight
        )
        detector = backend.build_issue_detector(noise)
        target_column_names = getattr(backend.y, "columns", None)
        reviewed_labels = detector.parse_reviewed_labels(
            reviewed, backend.pandas_index, target_column_names
        )
        # `reviewed` requires further fits, and the influence columns may require refits.
        with backend.executor.create_progress_bar("Table", 1 + influence) as progress_bar:
            report = detector.build_report(reviewed_labels, annotator_ids=annotator_ids)
            progress_bar.update()
            influence_columns = (
                {} if state is None else leave_one_out.compute_loo_statistics(state)._asdict()
            )
            progress_bar.update(int(influence))
        warn_if_weak_model(detector.weak_model_message)
        return report.to_frame(backend.pandas_index, target_column_names, **influence_columns)

    def diagnostics(self) -> Frame:
        """Compute the classic regression diagnostics of every training row.

        For least squares they equal statsmodels', signs included. For other models they
        use actual leave-one-out changes.

        Returns
        -------
        DataFrame
            In training order, indexed like X. Columns: ``leverage``, ``cooks_distance``,
            ``studentized_residual`` (external), ``dffits``, and ``dfbetas_<name>`` for each
            coefficient and the intercept.

        See Also
        --------
        self_influence : The change in each row's own loss if it is dropped.
        explain_params : The change in the parameters if each row is dropped.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> diagnostics = explainer.diagnostics()
        >>> diagnostics["leverage"].round(2).tolist()
        [0.6, 0.3, 0.2, 0.3, 0.6]
        >>> int(diagnostics["cooks_distance"].idxmax())
        4
        """
        tables.import_optional_dependency("pandas")
        table, self._latest_estimate.error = compute_regression_diagnostics(
            self._get_state("diagnostics")
        )
        return table
