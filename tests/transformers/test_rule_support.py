"""Which rule a transformer gets, and when that rule declares itself approximate."""

import numpy as np
import pandas as pd
import pytest
from rule_cases import RuleCase
from scipy import sparse
from sklearn import feature_selection as fs
from sklearn import preprocessing as pp
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer

from skinfluence._sklearn.pipeline.nodes import TransformerNode
from skinfluence._transformers.rules import RULE_CLASSES, build_transformer_rule

rng = np.random.default_rng(0)
X = rng.uniform(1, 2, (30, 4))
X_MISSING = np.where(rng.random(X.shape) < 0.1, np.nan, X)
DOCUMENTS = [" ".join(f"w{word_id}" for word_id in rng.integers(40, size=6)) for _ in X]
y = np.arange(len(X)) % 2
TRANSFORMER_CLASSES = [
    transformer_class
    for rule_class in RULE_CLASSES
    for transformer_class in rule_class.supported_options or ()
]


def build_case(steps, X):
    return RuleCase(steps, X, y, X[:2], feeds_linear_model=True)


@pytest.mark.filterwarnings("ignore:k=10 is greater")
@pytest.mark.parametrize("transformer_class", TRANSFORMER_CLASSES)
def test_unknown_parameter_or_fit_parameter_takes_general_path(transformer_class, monkeypatch):
    inputs = DOCUMENTS if issubclass(transformer_class, CountVectorizer) else X
    node = build_case([transformer_class()], inputs).nodes[0]
    assert build_transformer_rule(node, True, False).has_derivative

    monkeypatch.setattr(node, "fit_params", {"exposure": np.ones(len(X))})
    assert not build_transformer_rule(node, True, False).has_derivative

    monkeypatch.undo()
    params = node.transformer.get_params() | {"future_option": False}
    monkeypatch.setattr(node.transformer, "get_params", lambda deep=True: params)
    assert not build_transformer_rule(node, True, False).has_derivative


@pytest.mark.parametrize(
    ("transformer", "inputs"),
    [
        (pp.MinMaxScaler(clip=True), X),
        (pp.SplineTransformer(degree=0), X),
        (PCA(2, svd_solver="arpack", tol=0.1), X),
        (SimpleImputer(strategy=np.max), X),
        (CountVectorizer(dtype=np.uint8), DOCUMENTS),
        (fs.SelectKBest(fs.r_regression, k=2), X),
        (pp.StandardScaler(), X.astype(np.float16)),
        (SimpleImputer(), sparse.csr_matrix(X)),
        (pp.OrdinalEncoder(), pd.DataFrame({"day": pd.date_range("2020", periods=len(X))})),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unlisted_value_or_input_kind_takes_general_path(transformer, inputs):
    node = TransformerNode("transformer", transformer)
    node.fit_transform(inputs, y)
    assert not build_transformer_rule(node, True, False).has_derivative


@pytest.mark.parametrize(
    ("steps", "inputs", "expected"),
    [
        ([SimpleImputer(), fs.SelectKBest(k=2)], X_MISSING, True),
        ([SimpleImputer(), fs.SelectKBest(k=2)], X, False),
        ([SimpleImputer(strategy="most_frequent"), pp.OneHotEncoder()], X_MISSING, False),
        ([SimpleImputer(strategy="median"), pp.OneHotEncoder()], X_MISSING, True),
        ([pp.StandardScaler(), pp.OrdinalEncoder()], X, True),
        ([pp.StandardScaler(), pp.PolynomialFeatures(), fs.SelectKBest(k=2)], X, True),
        ([SimpleImputer(), pp.StandardScaler(), PCA(0.9)], X_MISSING, True),
        ([SimpleImputer(), pp.StandardScaler(), PCA(2)], X_MISSING, False),
        ([pp.OneHotEncoder(sparse_output=False), PCA(2)], np.arange(30)[:, None] % 5, True),
        ([TfidfVectorizer(), fs.SelectKBest(k=2)], DOCUMENTS, True),
        ([CountVectorizer(), fs.SelectKBest(k=2)], DOCUMENTS, False),
        ([CountVectorizer(min_df=2), fs.SelectKBest(k=2)], DOCUMENTS, True),
        ([CountVectorizer(), fs.SelectPercentile()], DOCUMENTS, True),
        ([CountVectorizer(min_df=2), TfidfTransformer()], DOCUMENTS, False),
        ([TfidfVectorizer(max_features=9)], DOCUMENTS, False),
    ],
    ids=lambda value: repr(value) if isinstance(value, bool) else None,
)
def test_rule_is_approximate_if_its_discrete_state_is_unknown(steps, inputs, expected):
    assert build_case(steps, inputs).rule.is_approximate == expected


@pytest.mark.parametrize(
    ("steps", "inputs"),
    [([PCA(2), pp.MinMaxScaler()], X), ([TfidfVectorizer(), TruncatedSVD(2)], DOCUMENTS)],
    ids=["sign flip", "column count"],
)
def test_rule_is_approximate_if_the_next_step_is_sensitive(steps, inputs):
    assert build_transformer_rule(build_case(steps, inputs).nodes[0], False, False).is_approximate
