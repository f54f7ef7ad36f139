"""Explainer methods for the influence of removing single training rows."""

from collections.abc import Callable
from copy import deepcopy
from numbers import Integral
from typing import Any, Literal

import numpy as np
from sklearn.utils import Bunch, check_scalar

from .._influence.refinement.rankings import RankingKind
from .._queries.features import attribution, input_gradient
from .._queries.top_k_search import compute_kind_mask
from .._queries.verification.exact_refits import build_verification_report
from .._utils import tables
from .._utils.indexing import get_pandas_index
from .._utils.typing import Array, Data, Frame
from .backends.base import LossQuery
from .estimator import BaseExplainer, build_loss_query


class InfluenceMixin(BaseExplainer):
    def explain(
        self,
        X: Data,
        y: Data,
        *,
        groups: Any = None,
        reduce: Literal["mean"] | None = None,
        sample_weight: Data = None,
    ) -> Array:
        """Compute the change in each test row's loss if each training row is dropped.

        To first order this is Koh and Liang's ``I_up,loss`` times −1/n.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        groups : array-like, dict or list, default=None
            Drop these groups instead, as in `explain_groups`, with exact refits.
        reduce : {None, "mean"}, default=None
            "mean" averages over the test rows without building the matrix.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        ndarray of shape (n_test, n_train), or (n_train,) if reduced
            Positive for helpful rows, negative for harmful ones.

        See Also
        --------
        top_influences : List the most influential training rows.
        explain_prediction : The change in the predictions if each row is dropped.
        verify : Compare the estimates with exact refits.

        References
        ----------
        Koh and Liang (2017), Understanding black-box predictions via influence functions.

        Rahnama Rad and Maleki (2020), A scalable estimate of the out-of-sample prediction error via
        approximate leave-one-out cross-validation.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> changes = explainer.explain([[5]], [5])
        >>> changes.shape
        (1, 5)
        >>> round(float(changes[0, 4]), 2)  # dropping the outlier lowers the loss
        -16.0
        """
        query, backend = build_loss_query(X, y, reduce, sample_weight), self._get_backend()
        if groups is not None:
            return backend.compute_group_loss_changes(query, self._validate_groups(groups))
        return self._record_error_and_get_values(backend.compute_loss_changes(query))

    def explain_prediction(
        self, X: Data, *, groups: Any = None, method: str | None = None
    ) -> Array:
        """Compute the change in each test row's prediction if each training row is dropped.

        Parameters
        ----------
        X : array-like
            Test rows.
        groups : array-like, dict or list, default=None
            Drop these groups instead, as in `explain_groups`, with exact refits.
        method : {None, "predict_proba"}, default=None
            By default the change is in the model's ``decision_function``, or in a
            regressor's ``predict``. A classifier that lacks the former, which only
            ``method="refit"`` takes, uses ``predict_proba``.

        Returns
        -------
        ndarray of shape (n_test, n_train) or (n_test, n_train, n_outputs)
            Probabilities have an output for each class, even if there are two.

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        explain_metric : The change in any function of the predictions.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> changes = explainer.explain_prediction([[5]])
        >>> round(float(changes[0, 4]), 2)  # without row 4, the prediction is 5 instead of 9
        -4.0
        """
        row_groups = None if groups is None else self._validate_groups(groups)
        result = self._get_backend().compute_prediction_changes(X, method, row_groups)
        deltas = self._record_error_and_get_values(result) if groups is None else result.values
        return deltas[:, 0] if deltas.shape[1] == 1 else deltas.transpose(0, 2, 1)

    def explain_params(self, rows: Data = None, *, groups: Any = None) -> Bunch:
        """Compute the change in the model's parameters if each row is dropped.

        To first order this is Koh and Liang's ``I_up,params`` times −1/n.

        Parameters
        ----------
        rows : array-like of int, default=None
            Positions of training rows; all of them by default.
        groups : array-like, dict or list, default=None
            Drop these groups instead, as in `explain_groups`, with exact refits.

        Returns
        -------
        Bunch
            ``coef`` and ``intercept``, shaped like the model's with a leading row axis.
            For a kernel model, ``coef`` is the change in ``dual_coef_``. A parameter
            that grows without bound, before or after, gets NaN.

        See Also
        --------
        explain_prediction : The change in the predictions if each row is dropped.
        diagnostics : Leverage, Cook's distance and related statistics.

        References
        ----------
        Koh and Liang (2017), Understanding black-box predictions via influence functions.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> explainer.explain_params([4]).coef.round(2).tolist()  # the slope falls from 2 to 1
        [[-1.0]]
        """
        backend = self._get_backend()
        if groups is None:
            row_indices = (
                np.arange(backend.n_samples) if rows is None else self._validate_row_indices(rows)
            )
            coef, intercept, relative_error = backend.compute_param_changes(row_indices)
            if len(np.unique(row_indices)) == backend.n_samples:
                self._latest_estimate.error = relative_error
        elif rows is None:
            coef, intercept, _ = backend.compute_param_changes(self._validate_groups(groups))
        else:
            raise ValueError("Pass rows or groups, not both.")
        return Bunch(coef=coef, intercept=intercept)

    def self_influence(self) -> Array:
        """Compute the change in each training row's own loss if it is dropped.

        Returns
        -------
        ndarray of shape (n_train,)

        See Also
        --------
        diagnostics : Leverage, Cook's distance and related statistics.
        label_issues : Rank the training rows by the probability of a wrong label.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> int(explainer.self_influence().argmax())
        4
        """
        return self._record_error_and_get_values(self._get_backend().compute_self_influence())

    def top_influences(
        self,
        X: Data,
        y: Data = None,
        *,
        k: int = 10,
        reduce: Literal["mean"] | None = None,
        kind: RankingKind = "both",
        sample_weight: Data = None,
        method: str | None = None,
    ) -> Frame:
        """List the training rows with the largest influence on each test row.

        Rows are refitted until each top-k list has converged and its values are within 2%.
        The whole matrix is never held in memory.

        Parameters
        ----------
        X : array-like
            Test rows.
        y : array-like, default=None
            Their labels, to rank by the change in loss. Without them, rows are ranked
            by the change in the prediction, as in `explain_prediction`: with two classes
            the score of ``classes_[1]``, and with more that of the predicted class.
        k : int, default=10
            Training rows per test row, largest absolute change first.
        reduce : {None, "mean"}, default=None
            "mean" returns one list, for the mean loss over the test rows.
        kind : {"both", "harmful", "helpful"}, default="both"
            List only rows whose removal lowers the loss, or only those that raise it.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.
        method : str, default=None
            Without `y`, the estimator's method whose output is meant, such as
            "predict_proba". The default is that of `explain_prediction`.

        Returns
        -------
        DataFrame
            Columns ``test`` and ``train`` (your index labels), ``position``, ``label``
            and ``change_if_removed``. For the mean loss there is no ``test``. Without `y`,
            ``quantity`` names the method whose output changes, and for a classifier
            ``output_class`` names the class.

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        create_report : Create a report on one prediction.
        InfluenceDisplay : Plot the most helpful and most harmful rows.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> top = explainer.top_influences([[5]], [5], k=2)
        >>> top["position"].tolist()
        [4, 3]
        >>> top["change_if_removed"].round(1).tolist()
        [-16.0, 13.5]
        """
        tables.import_optional_dependency("pandas")
        check_scalar(k, "k", Integral, min_val=1)
        query = build_loss_query(X, y, reduce, sample_weight)
        if kind not in ("both", "harmful", "helpful"):
            raise ValueError(f"kind must be 'both', 'harmful' or 'helpful'; got {kind!r}.")
        backend = self._get_backend()
        if y is None and (reduce is not None or kind != "both"):
            raise ValueError(
                f"reduce and kind refer to the test loss, so they need y; got reduce={reduce!r}, "
                f"kind={kind!r} and y=None."
            )
        if y is None and len(backend.encoding.output_counts) > 1:
            raise ValueError(
                "y is None and the model has several outputs, so there is no single prediction "
                "to rank by. Pass y, or use explain_prediction."
            )
        if y is not None and method is not None:
            raise ValueError(
                f"method={method!r} ranks by a prediction, and y by the loss. Pass one of them."
            )
        row_indices, deltas = backend.find_top_k(query, k, kind, method)
        kind_mask = compute_kind_mask(deltas, kind) & ~np.isnan(deltas)
        test_index_labels = (
            None
            if reduce
            else tables.get_index_labels(get_pandas_index(X, y), np.nonzero(kind_mask)[0])
        )
        table = tables.build_influence_table(
            test_index_labels,
            backend.pandas_index,
            backend.targets.original_y,
            row_indices[kind_mask],
            deltas[kind_mask],
        )
        if y is None:
            table["quantity"] = method or backend.get_default_method()
            if backend.encoding.classes is not None:
                (classes,) = backend.encoding.classes
                output_classes = (
                    np.repeat(classes[1:], len(deltas))
                    if len(classes) == 2
                    else np.ravel(backend.estimator.predict(deepcopy(X)))
                )
                table["output_class"] = output_classes[np.nonzero(kind_mask)[0]]
        return table

    def verify(
        self,
        X: Data,
        y: Data,
        *,
        rows: Data = None,
        refit: Literal["model", "pipeline"] = "model",
        sample_weight: Data = None,
    ) -> Bunch:
        """Refit exactly without each of some rows, and compare with `explain`.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        rows : array-like of int, default=None
            Positions of training rows. By default, the 50 most helpful and the 50 most
            harmful for the mean test loss.
        refit : {"model", "pipeline"}, default="model"
            "model" clones and fits every transformer that is not in ``fixed_steps_``, without
            the shortcuts of the estimate, and converges the model with skinfluence's optimizer.
            With "pipeline", scikit-learn refits the whole estimator at
            a tight tolerance, searches included: once per row, in parallel. The trees of a
            `LeafEncoder` are refitted only by "pipeline", and only if they are not frozen.
            Under ``method="refit"``, both options repeat the refits that `explain` has cached.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        Bunch
            ``rows``; ``predicted`` and ``actual`` loss changes, of shape
            (n_test, n_rows); their ``r2`` and ``relative_error``.

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        check : Measure the solver's error.
        VerificationDisplay : Plot estimated against actual changes.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> result = explainer.verify([[5]], [5], rows=[0, 4])
        >>> result.actual.round(2).tolist()
        [[9.0, -16.0]]
        >>> round(float(result.r2), 2)
        1.0
        """
        if refit not in ("model", "pipeline"):
            raise ValueError(f"refit must be 'model' or 'pipeline'; got {refit!r}.")
        row_indices = None if rows is None else self._validate_row_indices(rows)
        query = LossQuery(X, y, sample_weight)
        return build_verification_report(
            *self._get_backend().compare_with_refits(query, row_indices, refit)
        )

    def explain_features(
        self,
        X: Data,
        y: Data,
        rows: Data,
        *,
        kind: Literal["gradient", "share"] = "gradient",
        sample_weight: Data = None,
    ) -> Array:
        """Attribute the influence of `rows` on the mean test loss to their features.

        Features are the final model's inputs, as in ``feature_names_``.

        Parameters
        ----------
        X, y : array-like
            Test rows and their labels.
        rows : array-like of int
            Positions of training rows.
        kind : {"gradient", "share"}, default="gradient"
            "gradient" is the derivative of the test loss with respect to each feature of the row.
            "share" splits the change in loss if the row is dropped into feature attributions.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.

        Returns
        -------
        ndarray of shape (n_rows, n_features), or (n_rows, n_features + 1) for "share"
            A gradient is positive where raising the feature would raise the test loss. An
            attribution is positive where the feature helps. The last column is the remainder,
            including the intercept's, so that a row's attributions sum to its change in loss.

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        FeatureInfluenceDisplay : Plot the influence of one row's features.

        References
        ----------
        Koh and Liang (2017), Understanding black-box predictions via influence functions.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> shares = explainer.explain_features([[5]], [5], rows=[4], kind="share")
        >>> shares.shape  # one feature and the remainder
        (1, 2)
        >>> round(float(shares.sum()), 2)
        -16.0
        """
        if kind not in ("gradient", "share"):
            raise ValueError(f"kind must be 'gradient' or 'share'; got {kind!r}.")
        compute_feature_influence = (
            attribution.compute_feature_attributions
            if kind == "share"
            else input_gradient.compute_input_gradient
        )
        return compute_feature_influence(
            self._get_state("explain_features"),
            self._build_loss_functional(X, y, sample_weight),
            self._validate_row_indices(rows),
        )

    def explain_metric(
        self, X: Data, func: Callable[[Array], float], *, method: str | None = None
    ) -> Array:
        """Compute the change in any function of the predictions if each row is dropped.

        Parameters
        ----------
        X : array-like
            Test rows.
        func : callable
            Takes the predictions for X and returns a scalar. It is called at least once
            per training row.
        method : {None, "predict_proba"}, default=None
            The method that computes the predictions. By default it is the model's
            ``decision_function``, or a regressor's ``predict``.

        Returns
        -------
        ndarray of shape (n_train,)

        See Also
        --------
        explain : The change in test loss if each training row is dropped.
        explain_prediction : The change in the predictions if each row is dropped.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> changes = explainer.explain_metric([[5], [6]], lambda predictions: predictions.max())
        >>> round(float(changes[4]), 2)
        -5.0
        """
        if not callable(func):
            raise TypeError(f"func must be a function of the predictions; got {func!r}.")
        return self._record_error_and_get_values(
            self._get_backend().compute_metric_changes(X, func, method)
        )
