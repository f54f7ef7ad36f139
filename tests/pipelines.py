"""Pipelines with data-dependent transformers, real datasets, and reference scikit-learn refits."""

from functools import cache

import numpy as np
from reference import (
    clone_with_tight_tolerance,
    compute_refit_changes,
    compute_row_losses,
    load_dataset,
    load_docstring_corpus,
    load_r_dataset,
    make_datasets_without_groups,
    make_logistic_regression,
)
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.decomposition import PCA
from sklearn.feature_extraction import text
from sklearn.feature_selection import SelectKBest, VarianceThreshold, chi2, f_regression
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import shuffle


@cache
def load_pipeline_dataset(dataset_name, n=150):
    """Return X, y, X_test, y_test, with `n` training rows and 20 test rows.

    `dataset_name` may have suffixes. "-gaps" sets 15% of the entries to NaN. For "credit",
    "-numbers" keeps only the numeric columns, and "-amount" selects a regression target.
    """
    base_name, *options = dataset_name.split("-")
    if base_name == "documents":
        X, y = load_docstring_corpus()
        X = np.array(X, object)
    elif base_name == "credit":
        X = shuffle(load_r_dataset("modeldata", "credit_data"), random_state=0)
        y = X.pop("Status" if "amount" not in options else "Amount").to_numpy()
        y = y / 500 if "amount" in options else y
        X = X.select_dtypes("number").to_numpy(float) if "numbers" in options else X
    else:
        X, y, X_test, y_test = load_dataset(base_name)
        X, y = np.vstack([X_test, X]), np.append(y_test, y)
    if "gaps" in options:
        X = np.where(np.random.default_rng(0).random(X.shape) < 0.15, np.nan, X)
    return X[20 : 20 + n], y[20 : 20 + n], X[:20], y[:20]


def make_mixed_type_transformer(numeric_transformer, remainder):
    return ColumnTransformer(
        [("n", numeric_transformer, make_column_selector(dtype_include="number"))],
        remainder=remainder,
    )


def make_median_imputer():
    return SimpleImputer(strategy="median")


def build_pipeline(*estimators):
    return make_pipeline(*estimators)


STANDARD_SCALER = pp.StandardScaler
MODE_AND_ONE_HOT = build_pipeline(
    SimpleImputer(strategy="most_frequent"), pp.OneHotEncoder(drop="first", handle_unknown="ignore")
)
PIPELINE_CASES = {
    "median, scaler": (
        build_pipeline(make_median_imputer(), STANDARD_SCALER(), make_logistic_regression()),
        "credit-numbers",
    ),
    "mean, min-max, classes": (
        build_pipeline(
            SimpleImputer(add_indicator=True), pp.MinMaxScaler(), make_logistic_regression(C=10)
        ),
        "wine-gaps",
    ),
    "median, lasso": (
        build_pipeline(make_median_imputer(), STANDARD_SCALER(), lm.Lasso()),
        "diabetes-gaps",
    ),
    "median, robust, hinge": (
        build_pipeline(make_median_imputer(), pp.RobustScaler(), LinearSVC(C=0.1)),
        "credit-numbers",
    ),
    "median, least squares": (
        build_pipeline(make_median_imputer(), lm.LinearRegression()),
        "diabetes-gaps",
    ),
    "median, Poisson": (
        build_pipeline(make_median_imputer(), STANDARD_SCALER(), lm.PoissonRegressor()),
        "visits-gaps",
    ),
    "robust": (build_pipeline(pp.RobustScaler(), make_logistic_regression(C=0.1)), "cancer"),
    "frame": (
        build_pipeline(
            make_mixed_type_transformer(
                build_pipeline(make_median_imputer(), STANDARD_SCALER()), MODE_AND_ONE_HOT
            ),
            make_logistic_regression(),
        ),
        "credit",
    ),
    "PCA": (build_pipeline(PCA(10, svd_solver="full"), lm.RidgeClassifier()), "digits"),
    "scaler, PCA": (
        build_pipeline(STANDARD_SCALER(), PCA(5), make_logistic_regression()),
        "cancer",
    ),
    "scaler, PCA, classes": (
        build_pipeline(STANDARD_SCALER(), PCA(4), make_logistic_regression(C=0.3)),
        "wine",
    ),
    "PCA, selection": (
        build_pipeline(PCA(5), SelectKBest(f_regression, k=2), lm.Ridge(0.1)),
        "diabetes",
    ),
    "whitened": (
        build_pipeline(STANDARD_SCALER(), PCA(5, whiten=True), make_logistic_regression(C=0.1)),
        "cancer",
    ),
    "PCA, scaler, lasso": (build_pipeline(PCA(5), STANDARD_SCALER(), lm.Lasso(3)), "diabetes"),
    "median, scaler, share of variance": (
        build_pipeline(make_median_imputer(), STANDARD_SCALER(), PCA(0.9), lm.Ridge()),
        "diabetes-gaps",
    ),
    "polynomial": (
        build_pipeline(STANDARD_SCALER(), pp.PolynomialFeatures(), lm.Ridge(100)),
        "diabetes",
    ),
    "median, polynomial, scaler": (
        build_pipeline(
            make_median_imputer(),
            pp.PolynomialFeatures(include_bias=False),
            STANDARD_SCALER(),
            lm.Ridge(100),
        ),
        "diabetes-gaps",
    ),
    "splines": (build_pipeline(pp.SplineTransformer(), lm.Ridge()), "diabetes"),
    "median, quantile splines": (
        build_pipeline(
            make_median_imputer(),
            pp.SplineTransformer(knots="quantile", n_knots=3),
            make_logistic_regression(),
        ),
        "wine-gaps",
    ),
    "selection": (
        build_pipeline(STANDARD_SCALER(), SelectKBest(k=8), make_logistic_regression()),
        "cancer",
    ),
    "selection, regression": (
        build_pipeline(SelectKBest(f_regression, k=5), lm.Ridge(0.1)),
        "diabetes",
    ),
    "selection, counts": (
        build_pipeline(VarianceThreshold(5), SelectKBest(chi2, k=20), lm.RidgeClassifier(100)),
        "digits",
    ),
    "union": (
        build_pipeline(
            STANDARD_SCALER(),
            FeatureUnion([("pca", PCA(2)), ("all", "passthrough")], transformer_weights={"pca": 2}),
            make_logistic_regression(C=0.05),
        ),
        "cancer",
    ),
    "TF-IDF": (build_pipeline(text.TfidfVectorizer(), make_logistic_regression(C=3)), "documents"),
    "TF-IDF, bounds": (
        build_pipeline(text.TfidfVectorizer(min_df=2, max_df=0.3, sublinear_tf=True), LinearSVC()),
        "documents",
    ),
    "counts, TF-IDF": (
        build_pipeline(text.CountVectorizer(), text.TfidfTransformer(), make_logistic_regression()),
        "documents",
    ),
    "counts": (
        build_pipeline(text.CountVectorizer(min_df=3), make_logistic_regression(C=0.1)),
        "documents",
    ),
    "rbf": (build_pipeline(STANDARD_SCALER(), KernelRidge(kernel="rbf")), "diabetes"),
    "linear kernel": (build_pipeline(STANDARD_SCALER(), KernelRidge()), "diabetes"),
    "min-max, poly kernel": (
        build_pipeline(pp.MinMaxScaler(), KernelRidge(kernel="poly")),
        "diabetes",
    ),
    "target": (
        build_pipeline(
            TransformedTargetRegressor(
                lm.Ridge(0.1, fit_intercept=False), transformer=STANDARD_SCALER()
            )
        ),
        "diabetes",
    ),
    "target, Poisson": (
        build_pipeline(
            STANDARD_SCALER(),
            TransformedTargetRegressor(
                lm.PoissonRegressor(), transformer=STANDARD_SCALER(with_mean=False)
            ),
        ),
        "visits",
    ),
    "target, kernel": (
        build_pipeline(
            TransformedTargetRegressor(
                KernelRidge(kernel="rbf", gamma=10), transformer=pp.MinMaxScaler()
            )
        ),
        "diabetes",
    ),
}


def clone_pipeline_with_tight_tolerance(pipeline):
    pipeline = clone(pipeline)
    name, final_estimator = pipeline.steps[-1]
    if isinstance(final_estimator, TransformedTargetRegressor):
        final_estimator.regressor = clone_with_tight_tolerance(
            final_estimator.regressor, np.zeros((1, 1))
        )
    elif isinstance(final_estimator, LinearSVC):
        # The dual solver converges too slowly on heavy-tailed features.
        final_estimator.set_params(dual=False, tol=1e-13)
    else:
        is_text = isinstance(pipeline[0], text.CountVectorizer)
        pipeline.steps[-1] = (
            name,
            clone_with_tight_tolerance(final_estimator, np.zeros((1, 999 if is_text else 1))),
        )
    return pipeline


def compute_pipeline_losses(pipeline, X, y):
    return compute_row_losses(
        pipeline[-1], pipeline[:-1].transform(X) if len(pipeline) > 1 else X, y
    )


def compute_expected_changes(pipeline, X, y, X_test, y_test, groups):
    reduced_datasets = make_datasets_without_groups(X, y, groups)
    return compute_refit_changes(
        clone_pipeline_with_tight_tolerance(pipeline),
        (X, y),
        reduced_datasets,
        lambda fitted: compute_pipeline_losses(fitted, X_test, y_test),
    )
