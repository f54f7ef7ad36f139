"""The public estimator. Its methods validate arguments, call a backend and build tables."""

from .audit import AuditMixin
from .cleaning import CleaningMixin
from .report import ReportMixin
from .solver import SolverMixin
from .what_if import WhatIfMixin


class InfluenceExplainer(ReportMixin, WhatIfMixin, CleaningMixin, AuditMixin, SolverMixin):
    """Attribute a model's predictions and losses to its training rows.

    Every value is *after minus before*: the change if a training row is dropped and the
    whole estimator, preprocessing included, is refitted to convergence. A positive loss
    change indicates a helpful row. Frozen transformers, random draws, hyperparameters
    selected by a search, tuned thresholds and calibrations are held fixed.

    Parameters
    ----------
    estimator : estimator
        A supported linear model, alone or inside pipelines, searches and other wrappers;
        or any of them already fitted, inside ``FrozenEstimator``. With ``method="refit"``, any
        classifier or regressor.
    solver : {"auto", "cholesky", "cg", "lissa"} or solver, default="auto"
        How to multiply by the inverse Hessian. "auto" selects `Cholesky` or
        `ConjugateGradient` by estimated cost, and factorizes the Hessian later if that
        reduces the cost of a call.
    method : {"auto", "first_order", "newton", "refit"}, default="auto"
        "first_order" is Koh and Liang's derivative. "newton" approximates the exact refit.
        "auto" is "first_order" if `solver` is CG or LiSSA, and "newton" otherwise.
        "refit" calls the estimator's own ``fit`` once per row or group, with its own tolerance.
        A call over every row is then refused above 10,000 fits or an estimated 30 minutes.
    copy_X : bool, default=True
        Keep a private copy of the training matrix. If False, the matrix is used in
        place where possible, and you must not change it.
    n_jobs : int, default=None
        Workers for LiSSA's repeats, batches of test rows and refits.
    random_state : int, RandomState or None, default=None
        Seeds LiSSA, and each transformer, splitter or search in `estimator` that has
        ``random_state=None``. With ``method="refit"``, it seeds the final estimator too.
    verbose : int, default=0
        If positive, long calls show progress bars. A series of refits by the estimator's or a
        transformer's own ``fit`` shows one after ten seconds in any case.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`, with scikit-learn's coefficients unless its solver
        stopped early.
    solver_ : solver or None
        The solver in use; None under "refit".
    method_ : str
        The method in use.
    error_ : float
        The estimated relative error of the calling thread's latest result that covered
        every training row: against refits, or under "first_order" against the exact
        derivative. Before the first such result, it is the target relative error. Under
        "refit" it is 0.
    fixed_steps_ : dict
        The name of each transformer or hyperparameter that is held fixed, with the reason.
    feature_names_ : ndarray of str
        The names of the final model's inputs, through any wrapper: "x0", "x1" and so on if
        a transformer does not provide output feature names.
    classes_, n_features_in_, feature_names_in_
        Those of `estimator_`, where it has them.

    See Also
    --------
    CleanedModel : Fit an estimator on cleaned labels.
    LeafEncoder : Encode a tree ensemble for a linear surrogate model.
    audit_data : Check labels, cells, duplicates and slices in one call.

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
    >>> explainer.explain([[5]], [5])[0].round(1) + 0  # the last row is harmful
    array([  9. ,   0. ,   2.1,  13.5, -16. ])
    """
