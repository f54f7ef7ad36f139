"""Each rule's discontinuities and refit shortcuts, against scikit-learn's fits without rows."""

from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from rule_cases import (
    REJECTION_ERRORS,
    TEST_ROW_COUNT,
    RuleCase,
    convert_to_kind,
    generate_cases,
    make_unsorted_sparse,
)
from scipy import sparse
from sklearn import feature_selection as fs
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.utils import _safe_indexing

from skinfluence._sklearn.inputs import concatenate_rows
from skinfluence._sklearn.pipeline.graph import ignore_unknown_categories
from skinfluence._transformers import rules
from skinfluence._transformers.adjoint import Adjoint
from skinfluence._transformers.dataset_edit import DatasetEdit
from skinfluence._transformers.rules.base import StateChange, to_float64
from skinfluence._transformers.rules.input_kinds import (
    DENSE_NUMERIC_KINDS,
    NUMERIC_KINDS,
    InputKind,
)
from skinfluence._utils.arrays import to_dense

pytestmark = pytest.mark.filterwarnings("ignore")
ROW_COUNT = 20
TOTAL_ROW_COUNT = ROW_COUNT + TEST_ROW_COUNT


@pytest.fixture(params=[0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 6))])
def seed(request):
    return request.param


def compare_discontinuities(cases, get_state, min_precision=1.0):
    """Assert that each changed state has an id, and that rows with the same id have equal states.

    `get_state` maps a case, a fitted pipeline and the dropped rows to a comparable value. At least
    the fraction `min_precision` of the rows with an id must change the state.
    """
    changed_count = flagged_count = 0
    for case in cases:
        baseline = case.fit_without([])[0]
        state_by_id = {}
        for row_index, row_id in enumerate(case.rule.discontinuity_ids):
            try:
                state = get_state(case, case.fit_without([row_index])[0], [row_index])
            except REJECTION_ERRORS:
                continue
            baseline_state = get_state(case, baseline, [row_index])
            is_changed = state != baseline_state
            assert row_id or not is_changed, (case, row_index)
            change = state ^ baseline_state if isinstance(state, set) else state
            assert not row_id or state_by_id.setdefault(row_id, change) == change, (case, row_index)
            changed_count += is_changed
            flagged_count += bool(row_id)
    assert changed_count >= max(1, min_precision * flagged_count)


def to_group_matrix(groups, row_count):
    return sparse.csr_array(1.0 * np.array([np.isin(range(row_count), group) for group in groups]))


def compare_group_changes(case, get_state):
    """Assert that a removal or an addition that changes the state is not classified as NONE."""
    baseline = case.fit_without([])[0]
    groups = [[0, 1, 2], [3, 9], [5], list(range(8, 16))]
    changes = case.rule.classify_change_on_removal(to_group_matrix(groups, len(case.y)))
    for group in (groups[k] for k in np.flatnonzero(changes == StateChange.NONE)):
        try:
            refitted = case.fit_without(group)[0]
        except REJECTION_ERRORS:
            continue
        assert get_state(case, refitted, group) == get_state(case, baseline, group), (case, group)
    groups = [[0], [1], [2, 3], [3, 4, 5]]
    changes = case.rule.classify_change_on_addition(
        to_group_matrix(groups, TEST_ROW_COUNT), case.test_records[-1]
    )
    for group, change in zip(groups, changes, strict=True):
        # Any change makes the engine refit a group, but a single row only for a discrete one.
        if change >= (StateChange.DISCRETE if len(group) == 1 else StateChange.CONTINUOUS):
            continue
        X_added = _safe_indexing(case.X_test, group)
        X = (
            pd.concat([case.X, X_added])
            if hasattr(X_added, "iloc")
            else concatenate_rows(case.X, X_added)
        )
        try:
            refitted = clone(baseline).fit(X)
        except REJECTION_ERRORS:
            continue
        assert get_state(case, refitted, []) == get_state(case, baseline, []), (case, group)


def iter_with_group_checks(cases, get_state):
    for case in cases:
        compare_group_changes(case, get_state)
        yield case


def make_counts(rng, kind, column_count=12):
    """Return small counts with many ties and constant columns, or their noisy version."""
    X = rng.poisson(
        rng.choice([0, 0.1, 0.3, 1], column_count), (TOTAL_ROW_COUNT, column_count)
    ).astype(float)
    if rng.integers(2):
        X *= rng.uniform(0.5, 2, X.shape)
    return convert_to_kind(X, kind, rng), rng.integers(rng.integers(2, 4), size=TOTAL_ROW_COUNT)


def make_categories(rng, kind):
    """Return rare and tied categories, and missing values."""
    X = np.minimum(rng.geometric([0.35, 0.6, 0.85], (TOTAL_ROW_COUNT, 3)) - 1.0, 7)
    X[rng.random(X.shape) < rng.choice([0, 0.05, 0.3, 0.93], 3)] = np.nan
    return convert_to_kind(X, kind, rng), rng.integers(2, size=TOTAL_ROW_COUNT)


def get_support(case, pipeline, dropped_indices):
    return pipeline[-1].get_support().tolist()


SELECTOR_EXAMPLES = {
    "k": [1, 3, 6, 11],
    "percentile": [10, 25, 50, 62.5],
    "threshold": [0, 0.1, 0.25],
}


@pytest.mark.parametrize("selector_class", rules.UnivariateSelectorRule.supported_options)
def test_selector_discontinuities(selector_class, seed):
    cases = generate_cases(
        rules.UnivariateSelectorRule, selector_class, SELECTOR_EXAMPLES, make_counts, seed
    )
    compare_discontinuities(cases, get_support, 0.2)


@pytest.mark.parametrize("score_func", [fs.chi2, fs.f_classif])
def test_exact_score_ties_need_no_refit(score_func):
    """Equal counts tie at the threshold, among more than 2,000 columns."""
    rng = np.random.default_rng(0)
    X = sparse.csr_matrix(1 * (rng.random((31, 2500)) < 0.02))
    y = np.arange(31) < 11
    selectors = fs.SelectKBest(score_func, k=300), fs.SelectPercentile(score_func, percentile=12)
    cases = [RuleCase([selector], X, y, X[:2]) for selector in selectors]
    compare_discontinuities(cases, get_support)
    assert not any(case.rule.is_approximate for case in cases)


@pytest.mark.parametrize(
    "scaler", [pp.MinMaxScaler(), pp.StandardScaler(with_mean=False)], ids=repr
)
def test_selector_discontinuities_after_a_scaler(scaler, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.lognormal(size=(ROW_COUNT, 8)), np.arange(ROW_COUNT) % 2
    threshold = 0.999 * np.median(clone(scaler).fit_transform(X).var(axis=0))
    selectors = fs.SelectKBest(fs.chi2, k=3), fs.SelectKBest(k=3), fs.VarianceThreshold(threshold)
    cases = [RuleCase([scaler, selector], X, y, X[:2]) for selector in selectors]
    compare_discontinuities(cases, get_support)
    assert not any(case.rule.is_approximate for case in cases)


@lru_cache(2)
def encode_all_rows(encoder, case):
    encoder = ignore_unknown_categories(encoder)
    Z = np.vstack([to_dense(encoder.transform(X)) for X in (case.X, case.X_test)])
    return np.nan_to_num(Z, nan=-9)


def get_encoding(case, pipeline, dropped_indices):
    """Return the codes of the training and test rows, without columns that a model ignores."""
    Z = encode_all_rows(pipeline[-1], case)
    is_used = np.delete(Z[:ROW_COUNT], dropped_indices, axis=0).any(axis=0)
    if case.feeds_linear_model and isinstance(pipeline[-1], pp.OneHotEncoder):
        return sorted(Z[:, is_used].T.tolist())
    return Z.tolist()


ENCODER_EXAMPLES = {
    "categories": [[np.append(np.arange(8.0), np.nan)] * 3],
    "dtype": [np.float64, np.float32],
    "min_frequency": [None, 2, 3, 0.1, 0.155],
    "max_categories": [None, 1, 2, 4],
    "drop": [[0, 0, 0], np.zeros(3)],
    "feature_name_combiner": ["concat"],
    "unknown_value": [-1, np.nan],
    "encoded_missing_value": [-3],
}


@pytest.mark.parametrize("encoder_class", rules.CategoricalEncoderRule.supported_options)
def test_encoder_discontinuities(encoder_class, seed):
    cases = generate_cases(
        rules.CategoricalEncoderRule, encoder_class, ENCODER_EXAMPLES, make_categories, seed
    )
    compare_discontinuities(iter_with_group_checks(cases, get_encoding), get_encoding, 0.6)


def get_imputer_state(case, pipeline, dropped_indices):
    imputer = pipeline[-1]
    names = list(imputer.get_feature_names_out())
    if case.feeds_linear_model and dropped_indices:
        names = [name for name in names if not name.startswith("missingindicator")]
    return names, repr(imputer.statistics_.tolist()) * (imputer.strategy == "most_frequent")


IMPUTER_EXAMPLES = {"missing_values": [np.nan, np.nan, None, pd.NA, 1], "fill_value": [3, "other"]}


def generate_imputer_cases(seed):
    return generate_cases(
        rules.SimpleImputerRule,
        SimpleImputer,
        IMPUTER_EXAMPLES,
        make_categories,
        seed,
        min_count=20,
    )


def test_imputer_discontinuities(seed):
    cases = generate_imputer_cases(seed)
    compare_discontinuities(
        iter_with_group_checks(cases, get_imputer_state), get_imputer_state, 0.5
    )


@pytest.mark.parametrize("strategy", ["mean", "median"])
@pytest.mark.parametrize("kind", [InputKind.OBJECT, InputKind.NULLABLE])
def test_imputer_effect_with_none_and_na(kind, strategy):
    rng = np.random.default_rng(0)
    X = np.where(
        rng.random((TOTAL_ROW_COUNT, 2)) < 0.3, None, rng.integers(99, size=(TOTAL_ROW_COUNT, 2))
    )
    X = X if kind == InputKind.OBJECT else pd.DataFrame(X).convert_dtypes()
    case = RuleCase(
        [SimpleImputer(strategy=strategy)], X[:ROW_COUNT], np.zeros(ROW_COUNT), X[ROW_COUNT:]
    )
    G = rng.normal(size=(1, TOTAL_ROW_COUNT, 2))
    totals = [
        np.sum(G * case.fit_without(rows)[0].transform(X)) for rows in [[], *range(ROW_COUNT)]
    ]
    actual = case.rule.compute_first_order_effect(Adjoint.from_dense(G), case.test_records[0])
    assert_allclose(actual[0], np.subtract(totals[1:], totals[0]), atol=1e-10)


def get_unscaled_columns(case, pipeline, dropped_indices):
    """Return which columns have no spread, so that the scaler leaves them unscaled."""
    scaler = pipeline[-1]
    if isinstance(scaler, pp.MinMaxScaler):
        return (scaler.data_range_ == 0).tolist()
    if isinstance(scaler, pp.MaxAbsScaler):
        return (scaler.max_abs_ == 0).tolist()
    if scaler.scale_ is None:
        return None
    if isinstance(scaler, pp.StandardScaler):
        return (scaler.var_ < 1e-20).tolist()
    # The quantile range of booleans may be 1, which is also the scale of a column without spread.
    X = to_dense(to_float64(case.X))[pipeline.kept_indices]
    return (clone(scaler).set_params(unit_variance=False).fit(3 * X).scale_ == 1).tolist()


def make_rare_values(rng, kind):
    """Return columns with about 0, 1 or a quarter of nonzero values, and no spread of exactly 1."""
    is_nonzero = rng.random((TOTAL_ROW_COUNT, 4)) < [0.02, 0.05, 0.25, 0.3]
    X = is_nonzero * rng.choice([17.0, 29.0, 43.0], (TOTAL_ROW_COUNT, 4))
    return convert_to_kind(X, kind, rng), np.zeros(TOTAL_ROW_COUNT)


@pytest.mark.parametrize("scaler_class", rules.ScalerRule.supported_options)
def test_scaler_discontinuities(scaler_class, seed):
    examples = {"feature_range": [(0, 1), (-2, 3)], "quantile_range": [(25, 75), (10, 80)]}
    kinds = DENSE_NUMERIC_KINDS if scaler_class is pp.MinMaxScaler else NUMERIC_KINDS
    min_count = 15 * (scaler_class is pp.RobustScaler)
    cases = generate_cases(
        rules.ScalerRule, scaler_class, examples, make_rare_values, seed, kinds, min_count
    )
    compare_discontinuities(cases, get_unscaled_columns)


def get_coinciding_knots(case, pipeline, dropped_indices):
    return [(np.diff(spline.t) < 1e-9).tolist() for spline in pipeline[-1].bsplines_]


def test_spline_discontinuities(seed):
    cases = list(
        generate_cases(
            rules.SplineRule, pp.SplineTransformer, {"n_knots": [3, 4, 7]}, make_rare_values, seed
        )
    )
    compare_discontinuities(
        iter_with_group_checks(cases, get_coinciding_knots), get_coinciding_knots
    )
    for case in cases:
        knots = get_coinciding_knots(case, case.fit_without([])[0], [])
        assert case.rule.is_approximate == np.any(knots)


def make_categories_and_targets(rng, kind):
    """Return labels with a class of one row, which `target_type` may also treat as continuous."""
    X, y = make_categories(rng, kind)
    return X, np.where(np.arange(TOTAL_ROW_COUNT) == 3, rng.choice([0, 2, 0.5]), y)


def test_target_encoder_discontinuities_and_refit_shortcut(seed):
    def get_state(case, pipeline, dropped_indices):
        return pipeline[-1].target_type_, repr(pipeline[-1].classes_)

    examples = ENCODER_EXAMPLES | {"smooth": [0.0, 4.0], "cv": [2, 3], "random_state": [0, None]}
    cases = list(
        generate_cases(
            rules.TargetEncoderRule,
            pp.TargetEncoder,
            examples,
            make_categories_and_targets,
            seed,
            min_count=8,
        )
    )
    compare_discontinuities(cases, get_state)
    for case in cases:
        proxy = case.rule.build_refit_proxy(DatasetEdit(ROW_COUNT), case.y, None)
        assert_allclose(proxy.fit_transform(case.X), case.nodes[0].training_outputs, atol=1e-12)
        assert_allclose(proxy.transform(case.X_test), case.test_records[0].outputs, atol=1e-12)


def make_correlated_features(rng, kind):
    column_count = rng.choice([5, 5, ROW_COUNT, 24])
    mixing = rng.normal(size=(column_count,) * 2) * np.geomspace(9, 2, column_count)[:, None]
    X = rng.normal(size=(TOTAL_ROW_COUNT, column_count)) @ mixing
    return convert_to_kind(X, kind, rng), np.zeros(TOTAL_ROW_COUNT)


def get_component_count(case, pipeline, dropped_indices):
    return pipeline[-1].n_components_


PCA_EXAMPLES = {
    "n_components": [1, 2, 3, 0.8, 0.9],
    "iterated_power": [0, 2],
    "n_oversamples": [1, 10],
    "random_state": [0],
}


def generate_pca_cases(seed):
    return generate_cases(
        rules.PCARule, PCA, PCA_EXAMPLES, make_correlated_features, seed, min_count=25
    )


def test_pca_discontinuities(seed):
    cases = iter_with_group_checks(generate_pca_cases(seed), get_component_count)
    compare_discontinuities(cases, get_component_count, 0.05)


@pytest.mark.parametrize("n_components", ["mle", 0.9])
@pytest.mark.parametrize(
    "scalers",
    [[], [pp.StandardScaler()], pytest.param([pp.MinMaxScaler()], marks=pytest.mark.slow)],
    ids=repr,
)
def test_learned_component_count_is_exact(scalers, n_components, seed):
    rng = np.random.default_rng(seed)
    changed_count = 0
    while changed_count < 3:
        X = rng.normal(size=(ROW_COUNT, 6)) @ rng.normal(size=(6, 6))
        case = RuleCase([*scalers, PCA(n_components)], X, np.zeros(ROW_COUNT), X[:2])
        ids = case.rule.discontinuity_ids
        counts = np.array([case.fit_without(row)[0][-1].n_components_ for row in range(ROW_COUNT)])
        is_changed = counts != case.rule.transformer.n_components_
        assert not case.rule.is_approximate
        assert list(ids != 0) == list(is_changed | case.rule._find_crossing_rows())
        changed_count += is_changed.sum()


def test_row_that_swaps_orthogonal_components_is_a_discontinuity():
    X = np.zeros((40, 2))
    X[:20, 0], X[20:, 1] = np.resize([1, -1], 20), np.resize([0.99, -0.99], 20)
    case = RuleCase([PCA(1)], X, np.zeros(40), X[:2], True)
    compare_discontinuities(
        [case], lambda case, pipeline, rows: np.abs(pipeline[-1].components_).argmax()
    )


def compare_refit_shortcut(case, groups, to_invariant):
    """Compare the shortcut's outputs with scikit-learn's; return the number of shortcuts."""
    shortcut_count = 0
    for group in groups:
        edit = DatasetEdit(len(case.y), np.array(group, np.intp))
        proxy = case.rule.build_refit_proxy(edit, None, case.test_records[-1])
        if proxy is None:
            continue
        try:
            pipeline, Z = case.fit_without(group)
        except REJECTION_ERRORS:
            continue
        X, X_test = edit.apply_to_rows(case.X), case.X_test
        for step in pipeline[:-1] if len(pipeline) > 1 else []:
            X, X_test = step.transform(X), step.transform(X_test)
        actual, expected = (
            to_invariant(np.vstack([to_dense(block) for block in blocks]))
            for blocks in (
                (proxy.fit_transform(X), proxy.transform(X_test)),
                (Z, pipeline[-1].transform(X_test)),
            )
        )
        assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max(), err_msg=repr(case))
        shortcut_count += 1
    return shortcut_count


def normalize_signs(Z):
    return Z * np.sign(Z[0])


def test_pca_refit_shortcuts(seed):
    groups = [[], [0], [7], [1, 2, 3]]
    counts = [
        compare_refit_shortcut(case, groups, normalize_signs) for case in generate_pca_cases(seed)
    ]
    assert sum(counts)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("shape", "params", "scalers"),
    [
        ((60, 30), {"svd_solver": "randomized", "n_oversamples": 2}, []),
        ((60, 30), {"svd_solver": "randomized", "iterated_power": 0}, []),
        ((510, 60), {"svd_solver": "auto"}, []),
        ((25, 40), {"svd_solver": "full"}, []),
        ((60, 30), {"svd_solver": "full"}, [pp.StandardScaler()]),
    ],
)
def test_pca_refit_shortcut_exists_and_reproduces_the_solver(shape, params, scalers, whiten):
    X = np.random.default_rng(0).normal(size=shape)
    X[:, :3] = 0
    pca = PCA(5, whiten=whiten, random_state=0, **params)
    case = RuleCase([*scalers, pca], X, np.zeros(len(X)), X[:3] + 1)
    assert compare_refit_shortcut(case, [[], [0], [9]], normalize_signs) == 3


def make_documents(rng, kind):
    frequencies = 1 / np.arange(1, 41)
    word_ids = rng.choice(40, (TOTAL_ROW_COUNT, 7), p=frequencies / frequencies.sum())
    documents = [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]
    return [documents, np.array(documents), pd.Series(documents)][rng.integers(3)], np.zeros(
        TOTAL_ROW_COUNT
    )


@lru_cache(1)
def tokenize_documents(case):
    return [set(case.rule.transformer.build_analyzer()(document)) for document in case.X]


def get_vocabulary(case, pipeline, dropped_indices):
    """Return the terms, except those that fall below ``min_df`` with the dropped document."""
    vectorizer = pipeline[-1]
    documents = tokenize_documents(case)
    min_count = vectorizer.min_df * (ROW_COUNT - 1 if isinstance(vectorizer.min_df, float) else 1)
    return set(vectorizer.vocabulary_) - {
        term
        for term in documents[dropped_indices[0]]
        if sum(term in terms for terms in documents) - 1 < min_count
    }


VECTORIZER_EXAMPLES = {
    "encoding": ["utf-8"],
    "decode_error": ["strict"],
    "strip_accents": ["ascii", str.strip],
    "preprocessor": [str.upper],
    "tokenizer": [str.split],
    "analyzer": [str.split],
    "stop_words": [["w1"]],
    "token_pattern": [r"\w+"],
    "ngram_range": [(1, 1), (1, 2)],
    "max_df": [1.0, 0.5, 6],
    "min_df": [1, 2, 0.1, 0.155],
    "max_features": [None, 5, 18],
    "vocabulary": [None, None, None, ["w0", "w3", "w1"]],
}


def generate_vectorizer_cases(vectorizer_class, seed):
    return generate_cases(
        rules.TfidfRule,
        vectorizer_class,
        VECTORIZER_EXAMPLES,
        make_documents,
        seed,
        {InputKind.TEXT},
    )


@pytest.mark.parametrize("vectorizer_class", [CountVectorizer, TfidfVectorizer])
def test_vocabulary_discontinuities(vectorizer_class, seed):
    compare_discontinuities(generate_vectorizer_cases(vectorizer_class, seed), get_vocabulary)


@pytest.mark.parametrize("vectorizer_class", [CountVectorizer, TfidfVectorizer])
def test_vectorizer_refit_shortcut(vectorizer_class, seed):
    for case in generate_vectorizer_cases(vectorizer_class, seed):
        # Before a linear model, the order of the columns and those of zeros do not matter.
        to_invariant = (lambda Z: Z @ Z.T) if case.feeds_linear_model else np.asarray
        count = compare_refit_shortcut(case, [[], [0], [7], [1, 2, 3]], to_invariant)
        assert count or case.rule.transformer.vocabulary is not None


def test_tfidf_transformer_counts_documents_as_scikit_learn(seed):
    """Only the idf depends on the rows. An explicit zero counts as an occurrence."""

    def make_data(rng, kind):
        X = rng.poisson(0.7, (200, 5)).astype(float)
        X = (
            make_unsorted_sparse(X, rng)
            if kind == InputKind.SPARSE
            else convert_to_kind(X, kind, rng)
        )
        return X, np.zeros(200)

    for case in generate_cases(
        rules.TfidfRule, TfidfTransformer, {}, make_data, seed, NUMERIC_KINDS
    ):
        assert not case.rule.discontinuity_ids.any()
        if case.rule.transformer.use_idf:
            baseline, refitted = (case.fit_without(rows)[0][-1].idf_ for rows in ([], [0]))
            ratios = np.array(case.rule._loo_idf_ratios)
            assert_allclose(np.abs(ratios - refitted / baseline).min(axis=0), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("transformer", "X", "X_added", "get_state"),
    [
        (
            CountVectorizer(),
            ["aa bb", "bb"],
            ["aa", "aa cc"],
            lambda fitted: len(fitted.vocabulary_),
        ),
        (pp.StandardScaler(), [[1], [1]], [[1], [2]], lambda fitted: fitted.var_[0] > 0),
        (pp.TargetEncoder(cv=2), [[0], [1]], [[1], [2]], lambda fitted: len(fitted.categories_[0])),
        (PCA(1), [[1, 0], [-1, 0]], [[2, 0], [0, 9]], lambda fitted: fitted.components_.argmax()),
    ],
    ids=["word", "constant column", "category", "component"],
)
def test_added_row_is_discrete_if_it_changes_the_state(transformer, X, X_added, get_state):
    y = np.linspace(0, 1, 11)
    case = RuleCase([transformer], X * 5, y[:10], X_added)
    baseline_state = get_state(case.rule.transformer)
    expected = [
        get_state(clone(transformer).fit([*X * 5, row], y)) != baseline_state for row in X_added
    ]
    changes = case.rule.classify_change_on_addition(
        to_group_matrix([[0], [1]], 2), case.test_records[0]
    )
    assert list(changes == StateChange.DISCRETE) == expected == [False, True]
