"""Each rule's derivatives, against finite differences of scikit-learn's own transformer.

The differentiated function is ``f_b = Σ_jc G_bjc Z_jc``, where Z is the transformer's output for
the training rows followed by the test rows, and the cotangent G is random. The first-order effect
is compared with the change in f after a refit without one row. The vector-Jacobian product (VJP)
is compared with central differences of f in the input, with a refit at each perturbed input.
"""

import numpy as np
import pytest
from reference import compute_relative_error
from scipy import sparse
from sklearn import feature_selection as fs
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import KFold, StratifiedKFold

from skinfluence._sklearn.pipeline.nodes import TransformerNode
from skinfluence._sklearn.pipeline.proxies import TransformRecord
from skinfluence._transformers.adjoint import Adjoint, ElementwiseTerm, LowRankTerm
from skinfluence._transformers.rules import build_transformer_rule

TEST_ROW_COUNT = 8
BATCH_SIZE = 3


def make_features(row_count=40, column_count=3):
    """Return training and test rows with no ties and a different scale in each column."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (row_count + TEST_ROW_COUNT, column_count))
    # Some test values lie outside the range of the training values.
    X[row_count:] *= 1.3
    X = (X + 0.2) * np.geomspace(4, 0.5, column_count)
    return X[:row_count], X[row_count:]


def make_documents(row_count, word_count, length):
    """Return training and test documents of `length` words, with Zipf frequencies."""
    rng = np.random.default_rng(0)
    words = [f"word{index}" for index in range(word_count)]
    proba = 1 / np.arange(1, word_count + 1)
    tokens = rng.choice(words, (row_count + TEST_ROW_COUNT, length), p=proba / proba.sum())
    documents = np.array([" ".join(row) for row in tokens], object)
    return documents[:row_count], documents[row_count:]


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix, float)


def build_rule(transformer, X, X_test, y=None, is_last_scaler=False, **fit_params):
    """Return the rule of a fitted clone of `transformer`, and the record of `X_test`."""
    node = TransformerNode("transformer", clone(transformer))
    node.fit_transform(X, y, **fit_params)
    return build_transformer_rule(node, False, is_last_scaler), TransformRecord(
        X_test, node.transformer.transform(X_test)
    )


def compute_outputs(transformer, X, X_test, y=None, dropped=(), **fit_params):
    """Fit without the `dropped` rows, and transform all training rows and test rows."""
    X_kept = np.delete(X, dropped, axis=0)
    y_kept = None if y is None else np.delete(y, dropped)
    fit_params = {name: np.delete(values, dropped) for name, values in fit_params.items()}
    fitted = clone(transformer).fit(X_kept, y_kept, **fit_params)
    return to_dense(fitted.transform(np.concatenate([X, X_test])))


def make_cotangent(shape, layout="dense"):
    """Return a random adjoint in the given `layout`, and the same values as a dense array."""
    rng = np.random.default_rng(1)
    row_count, column_count = shape
    if layout == "dense":
        G = rng.standard_normal((BATCH_SIZE, *shape))
        return Adjoint.from_dense(G), G
    left, entries = rng.standard_normal((row_count, 2)), rng.standard_normal(shape)
    left_core = rng.standard_normal((BATCH_SIZE, 2, column_count))
    right_core = rng.standard_normal((BATCH_SIZE, row_count, 2))
    right = rng.standard_normal((2, column_count))
    factors = rng.standard_normal((BATCH_SIZE, column_count))
    G = left @ left_core + right_core @ right + entries * factors[:, None]
    terms = (
        LowRankTerm(left, left_core, None),
        LowRankTerm(None, right_core, right),
        ElementwiseTerm(entries, factors),
    )
    return Adjoint(terms, G.shape), G


def contract_outputs(G, outputs):
    """Return f for a stack of m `outputs`, with shape (BATCH_SIZE, m)."""
    return np.einsum("bjc,mjc->bm", G, np.asarray(outputs))


def compute_effect_error(transformer, X, X_test, row_indices=None, **fit_params):
    """Return the larger relative error of the first-order effect over both adjoint layouts."""
    row_indices = np.arange(len(X)) if row_indices is None else row_indices
    rule, record = build_rule(transformer, X, X_test, **fit_params)
    Z = compute_outputs(transformer, X, X_test, **fit_params)
    deltas = [
        compute_outputs(transformer, X, X_test, dropped=[index], **fit_params) - Z
        for index in row_indices
    ]
    errors = []
    for layout in ("dense", "factored"):
        adjoint, G = make_cotangent(Z.shape, layout)
        actual = rule.compute_first_order_effect(adjoint, record)[:, row_indices]
        errors.append(compute_relative_error(actual, contract_outputs(G, deltas)))
    return np.max(errors)


def compute_vjp_error(transformer, X, X_test, y=None, is_last_scaler=False, **fit_params):
    """Return the larger relative error of the VJP along random directions over both layouts."""
    rule, record = build_rule(transformer, X, X_test, y, is_last_scaler, **fit_params)
    inputs = np.vstack([X, X_test])
    directions = np.random.default_rng(2).standard_normal((4, *inputs.shape))
    step_size = 1e-6
    derivatives = []
    for direction in directions:
        upper, lower = (
            compute_outputs(transformer, *np.split(inputs + delta, [len(X)]), y, **fit_params)
            for delta in (step_size * direction, -step_size * direction)
        )
        derivatives.append((upper - lower) / (2 * step_size))
    errors = []
    for layout in ("dense", "factored"):
        adjoint, G = make_cotangent(derivatives[0].shape, layout)
        actual = contract_outputs(rule.compute_vjp(adjoint, record).to_dense(), directions)
        errors.append(compute_relative_error(actual, contract_outputs(G, derivatives)))
    return np.max(errors)


SCALERS = [
    pp.StandardScaler(),
    pp.StandardScaler(with_mean=False),
    pp.StandardScaler(with_std=False),
    pp.MinMaxScaler(),
    pp.MinMaxScaler(feature_range=(-2, 3)),
    pp.MaxAbsScaler(),
    pp.RobustScaler(),
    pp.RobustScaler(quantile_range=(10, 80), unit_variance=True),
    pp.RobustScaler(with_centering=False),
]


@pytest.mark.parametrize("scaler", SCALERS, ids=repr)
def test_scaler_effect_matches_refits(scaler):
    X, X_test = make_features(200)
    extreme_rows = np.union1d(X.argmin(axis=0), X.argmax(axis=0))
    assert compute_effect_error(scaler, X, X_test, np.union1d(extreme_rows, range(6))) < 0.05


@pytest.mark.parametrize("is_last_scaler", [False, True])
@pytest.mark.parametrize("scaler", SCALERS, ids=repr)
def test_scaler_vjp_matches_finite_differences(scaler, is_last_scaler):
    assert compute_vjp_error(scaler, *make_features(), is_last_scaler=is_last_scaler) < 1e-6


def test_weighted_scaler_derivatives_match_finite_differences():
    X, X_test = make_features(200)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(X))
    scaler = pp.StandardScaler()
    assert compute_effect_error(scaler, X, X_test, np.arange(10), sample_weight=weights) < 0.03
    assert compute_vjp_error(scaler, X, X_test, sample_weight=weights) < 1e-6


@pytest.mark.parametrize("add_indicator", [False, True])
@pytest.mark.parametrize("strategy", ["mean", "median"])
@pytest.mark.filterwarnings("ignore:Skipping features without any observed values")
def test_imputer_effect_matches_refits(strategy, add_indicator):
    X, X_test = make_features(25, 4)
    X[:, 0] = np.nan  # The imputer removes this column.
    X[::4, 1] = X[1::5, 2] = np.nan
    X_test[::3] = np.nan  # Column 3 has missing values only in test rows.
    imputer = SimpleImputer(strategy=strategy, add_indicator=add_indicator)
    assert compute_effect_error(imputer, X, X_test) < 1e-10


def test_imputer_vjp_matches_finite_differences_without_missing_values():
    assert compute_vjp_error(SimpleImputer(), *make_features()) < 1e-6


def test_imputer_has_no_vjp_with_missing_values():
    X, X_test = make_features()
    X_test[0, 0] = np.nan
    rule, record = build_rule(SimpleImputer(), X, X_test)
    adjoint, _ = make_cotangent((len(X) + len(X_test), X.shape[1]))
    assert rule.compute_vjp(adjoint, record) is None


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [2, 4])
def test_pca_effect_matches_refits(n_components, whiten):
    pca = PCA(n_components, whiten=whiten, svd_solver="full")
    assert compute_effect_error(pca, *make_features(400, 4), np.arange(12)) < 0.02


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("shape", [(40, 4), (8, 12)], ids=["tall", "wide"])
def test_pca_vjp_matches_finite_differences(shape, whiten):
    pca = PCA(2, whiten=whiten, svd_solver="full")
    assert compute_vjp_error(pca, *make_features(*shape)) < 1e-5


SPLINES = [
    pp.SplineTransformer(),
    pp.SplineTransformer(knots="quantile", n_knots=4),
    pp.SplineTransformer(degree=2, include_bias=False, extrapolation="linear"),
    pp.SplineTransformer(extrapolation="continue"),
    pp.SplineTransformer(extrapolation="periodic"),
]


@pytest.mark.parametrize("splines", SPLINES, ids=repr)
def test_spline_effect_matches_refits(splines):
    X, X_test = make_features(300, 2)
    row_indices = np.union1d([X.argmin(axis=0), X.argmax(axis=0)], range(4))
    rule, record = build_rule(splines, X, X_test)
    Z = compute_outputs(splines, X, X_test)
    deltas = [compute_outputs(splines, X, X_test, dropped=[index]) - Z for index in row_indices]
    _, G = make_cotangent(Z.shape)
    # A dropped extreme row lies outside the new knots, where its own output is not smooth.
    G[:, row_indices] = 0
    actual = rule.compute_first_order_effect(Adjoint.from_dense(G), record)[:, row_indices]
    assert compute_relative_error(actual, contract_outputs(G, deltas)) < 0.05


@pytest.mark.parametrize("splines", SPLINES, ids=repr)
def test_spline_vjp_matches_finite_differences(splines):
    assert compute_vjp_error(splines, *make_features(40, 2)) < 1e-4


@pytest.mark.parametrize(
    "params",
    [{}, {"norm": "l1"}, {"norm": None}, {"smooth_idf": False}, {"sublinear_tf": True}],
    ids=repr,
)
def test_tfidf_effect_matches_refits(params):
    """The effect of dropping a row excludes that row's own output."""
    documents, test_documents = make_documents(200, 20, 12)
    counts = CountVectorizer().fit_transform(np.append(documents, test_documents)).toarray()
    X, X_test = np.split(counts, [len(documents)])
    transformer = TfidfTransformer(**params)
    rule, record = build_rule(transformer, X, X_test)
    Z = compute_outputs(transformer, X, X_test)
    deltas = [compute_outputs(transformer, X, X_test, dropped=[index]) - Z for index in range(10)]
    for index, delta in enumerate(deltas):
        delta[index] = 0
    adjoint, G = make_cotangent(Z.shape, "factored")
    assert (
        compute_relative_error(
            rule.compute_first_order_effect(adjoint, record)[:, :10], contract_outputs(G, deltas)
        )
        < 0.02
    )


@pytest.mark.parametrize(
    "vectorizer",
    [TfidfVectorizer(norm=None), TfidfVectorizer(norm=None, min_df=2), CountVectorizer(min_df=2)],
    ids=repr,
)
def test_vectorizer_effect_is_exact_for_linear_function_of_gram_matrix(vectorizer):
    """For ``f = Σ_jk A_jk z_j · z_k`` it is exact, even if words leave the vocabulary."""
    X, X_test = make_documents(15, 60, 8)
    branch_weight = 2.0  # As in the transformer_weights of a FeatureUnion.
    Z = branch_weight * compute_outputs(vectorizer, X, X_test)
    A = np.random.default_rng(1).standard_normal((BATCH_SIZE, len(Z), len(Z)))
    A = A + A.swapaxes(1, 2)
    deltas = []
    for index in range(len(X)):
        refitted = branch_weight * compute_outputs(vectorizer, X, X_test, dropped=[index])
        delta = refitted @ refitted.T - Z @ Z.T
        delta[index] = delta[:, index] = 0
        deltas.append(delta)
    G = 2 * A @ Z
    adjoint = Adjoint((LowRankTerm(None, G, None),), G.shape, A.diagonal(0, 1, 2)[:, : len(X)])
    rule, record = build_rule(vectorizer, X, X_test)
    actual = rule.compute_first_order_effect(
        adjoint.select_columns(slice(None), branch_weight), record
    )
    assert compute_relative_error(actual, contract_outputs(A, deltas)) < 1e-10


def compute_cross_fitted_outputs(encoder, X, X_test, y, splits, dropped=()):
    """Encode each fold by the other folds and `X_test` by all, without the `dropped` rows."""
    kept = np.setdiff1d(np.arange(len(X)), dropped)
    test_outputs = clone(encoder).fit(X[kept], y[kept]).transform(X_test)
    outputs = np.empty((len(X), test_outputs.shape[1]))
    for train_indices, fold_indices in splits:
        kept = np.setdiff1d(train_indices, dropped)
        outputs[fold_indices] = clone(encoder).fit(X[kept], y[kept]).transform(X[fold_indices])
    return np.vstack([outputs, test_outputs])


@pytest.mark.parametrize("smooth", ["auto", 5.0])
@pytest.mark.parametrize("target_type", ["continuous", "binary", "multiclass"])
def test_target_encoder_effect_matches_refits_with_fixed_folds(target_type, smooth):
    rng = np.random.default_rng(0)
    X, X_test = rng.integers(0, [4, 7], (90, 2)), rng.integers(0, [4, 7], (TEST_ROW_COUNT, 2))
    X_test[0] = 99  # An unknown category is encoded as the mean of y.
    y = X[:, 0] / 2 + rng.standard_normal(len(X))
    if target_type != "continuous":
        y = np.digitize(y, [0.7] if target_type == "binary" else [0.2, 1.2])
    splitter = (KFold if target_type == "continuous" else StratifiedKFold)(3)
    splits = list(splitter.split(X, y))
    encoder = pp.TargetEncoder(target_type=target_type, smooth=smooth, cv=3, shuffle=False)
    Z = compute_cross_fitted_outputs(encoder, X, X_test, y, splits)
    np.testing.assert_allclose(Z[: len(X)], clone(encoder).fit_transform(X, y))
    row_indices = np.arange(0, len(X), 15)
    deltas = [
        compute_cross_fitted_outputs(encoder, X, X_test, y, splits, [index]) - Z
        for index in row_indices
    ]
    rule, record = build_rule(encoder, X, X_test, y)
    adjoint, G = make_cotangent(Z.shape, "factored")
    assert (
        compute_relative_error(
            rule.compute_first_order_effect(adjoint, record)[:, row_indices],
            contract_outputs(G, deltas),
        )
        < 2e-3
    )


def make_selection_problem():
    """Return X, X_test and y, with column scores so close that one row can reorder them."""
    rng = np.random.default_rng(0)
    X, X_test = np.split(rng.uniform(0, 1, (24 + TEST_ROW_COUNT, 10)), [24])
    return X, X_test, np.arange(len(X)) % 3


SELECTORS = [
    fs.SelectKBest(fs.f_classif, k=4),
    fs.SelectKBest(fs.f_regression, k=4),
    fs.SelectKBest(fs.chi2, k=4),
    fs.SelectPercentile(percentile=30),
    fs.VarianceThreshold(0.085),
]
SELECTOR_IDS = ["f_classif", "f_regression", "chi2", "percentile", "variance"]


@pytest.mark.parametrize(
    "selector", [*SELECTORS, fs.SelectFpr(alpha=0.5)], ids=[*SELECTOR_IDS, "fpr"]
)
def test_selector_vjp_matches_finite_differences(selector):
    assert compute_vjp_error(selector, *make_selection_problem()) < 1e-6


@pytest.mark.parametrize("selector", SELECTORS, ids=SELECTOR_IDS)
def test_selector_discontinuities_match_refits(selector):
    """A selector has no first-order effect. Rows share an id if they lead to equal supports."""
    X, X_test, y = make_selection_problem()
    supports = np.array(
        [
            clone(selector).fit(np.delete(X, dropped, 0), np.delete(y, dropped)).get_support()
            for dropped in [[], *range(len(X))]
        ]
    )
    expected = (supports[:, None] == supports).all(axis=-1)
    assert 0 < expected[0, 1:].sum() < len(X)
    rule, _ = build_rule(selector, X, X_test, y)
    ids = np.append(0, rule.discontinuity_ids)
    np.testing.assert_array_equal(ids[:, None] == ids, expected)
    assert not rule.relative_state_change.any()


@pytest.mark.parametrize(
    "encoder",
    [
        pp.OneHotEncoder(handle_unknown="ignore"),
        pp.OneHotEncoder(handle_unknown="ignore", min_frequency=3),
        pp.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=["one-hot", "min_frequency", "ordinal"],
)
def test_encoder_discontinuities_match_refits(encoder):
    """An encoder has no first-order effect, so its output is constant except at those rows."""
    X = np.repeat(np.arange(5), [6, 1, 3, 2, 4])[:, None]
    X_test = X[:2]
    Z = compute_outputs(encoder, X, X_test)
    expected = [
        not np.array_equal(compute_outputs(encoder, X, X_test, dropped=[index]), Z)
        for index in range(len(X))
    ]
    assert any(expected)
    rule, _ = build_rule(encoder, X, X_test)
    np.testing.assert_array_equal(rule.discontinuity_ids != 0, expected)
    assert not rule.relative_state_change.any()


@pytest.mark.parametrize(
    "transformer",
    [
        pp.PolynomialFeatures(3),
        pp.Normalizer(),
        pp.FunctionTransformer(np.tanh),
        pp.SplineTransformer(knots=np.linspace([-5, -2, -1], [6, 2, 1], 4)),
        RBFSampler(gamma=0.1, n_components=6, random_state=0),
    ],
    ids=lambda transformer: type(transformer).__name__,
)
def test_stateless_transformer_vjp_matches_finite_differences(transformer):
    assert compute_vjp_error(transformer, *make_features()) < 1e-4


@pytest.mark.parametrize(
    "transformer", [pp.StandardScaler(), pp.PowerTransformer(), PCA(2)], ids=repr
)
def test_frozen_transformer_vjp_matches_finite_differences(transformer):
    X, X_test = make_features()
    assert compute_vjp_error(FrozenEstimator(clone(transformer).fit(X)), X, X_test) < 1e-4
