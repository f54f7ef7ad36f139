"""Whether a step depends on other rows is decided by its behavior."""

import time

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler

from skinfluence import InfluenceExplainer
from skinfluence._sklearn.pipeline.proxies import TransformRecord
from skinfluence._sklearn.pipeline.statelessness import is_stateless_and_rowwise

ROW_COUNT = 2000
RNG = np.random.default_rng(0)
FLOATS = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 6))).add_prefix("x")
TIED_INTEGERS = pd.DataFrame(RNG.integers(0, 4, (ROW_COUNT, 2))).add_prefix("x")
ONE_MISSING = FLOATS.mask((np.arange(ROW_COUNT)[:, None] == 1234) & (np.arange(6) == 4))
ONE_COPY = FLOATS.iloc[np.r_[:ROW_COUNT, 77]].reset_index(drop=True)
CATEGORIES = pd.DataFrame({"color": np.where(np.arange(ROW_COUNT) == 900, "mauve", "red")})
DOCUMENTS = [f"word{index % 50} word{index % 7}" for index in range(ROW_COUNT)]


class FittedFunction(TransformerMixin, BaseEstimator):
    """Stores ``compute_state(X)`` in ``fit``, and returns ``apply_state(X, state)``."""

    def __init__(self, compute_state, apply_state):
        self.compute_state = compute_state
        self.apply_state = apply_state

    def fit(self, X, y=None):
        self.state_ = self.compute_state(X)
        return self

    def transform(self, X):
        return self.apply_state(X, self.state_)


def lump_rare_values(frame):
    frequencies = frame["color"].map(frame["color"].value_counts(normalize=True))
    return frame.mask((frequencies < 0.01).to_numpy()[:, None], "other")


def run_float32_network(X, weights):
    return np.tanh(np.asarray(X, np.float32) @ weights).squeeze()


STATELESS_CASES = {
    "ufunc": (FunctionTransformer(np.arcsinh), ONE_MISSING),
    "normalizer": (Normalizer(), FLOATS),
    "hashing": (HashingVectorizer(), DOCUMENTS),
    "text": (FunctionTransformer(lambda texts: [text.upper() for text in texts]), DOCUMENTS),
    "strings": (FunctionTransformer(lambda frame: frame + "!"), CATEGORIES),
    "network": (
        FittedFunction(lambda X: np.float32(np.arange(48).reshape(6, 8) % 5), run_float32_network),
        FLOATS,
    ),
    "timestamp": (FittedFunction(lambda X: time.perf_counter_ns(), lambda X, _: 2 * X), FLOATS),
    "row count": (FittedFunction(len, lambda X, _: 2 * X), FLOATS),
}
STATEFUL_CASES = {
    "clip one column": (
        FunctionTransformer(lambda X: X.assign(x5=X["x5"].clip(upper=X["x5"].quantile(0.999)))),
        FLOATS,
    ),
    "fill one value": (FunctionTransformer(lambda X: X.fillna(X.mean())), ONE_MISSING),
    "flag one copy": (FunctionTransformer(lambda X: X.assign(copy=X.duplicated())), ONE_COPY),
    "lump one category": (FunctionTransformer(lump_rare_values), CATEGORIES),
    "forward fill of strings": (
        FunctionTransformer(pd.DataFrame.ffill),
        CATEGORIES.mask(np.isin(np.arange(ROW_COUNT), [5, 6, 7])[:, None]),
    ),
    "interpolated series": (
        FunctionTransformer(lambda column: column.interpolate().to_frame()),
        ONE_MISSING["x4"],
    ),
    "sentinel": (
        FunctionTransformer(lambda X: X.mask(X == 0, X.mean(), axis=1)),
        ONE_MISSING.fillna(0),
    ),
    "lag": (FunctionTransformer(lambda X: X.shift(fill_value=0)), FLOATS),
    "scale by row count": (FittedFunction(len, lambda X, count: X / count), FLOATS),
    "unused imputer": (FittedFunction(pd.DataFrame.mean, pd.DataFrame.fillna), FLOATS),
    "winsorizer on ties": (
        FittedFunction(lambda X: X.quantile(0.95), lambda X, cap: X.clip(upper=cap, axis=1)),
        TIED_INTEGERS,
    ),
    "codes by appearance": (
        FittedFunction(
            lambda X: {value: code for code, value in enumerate(X["x0"].unique())},
            lambda X, codes: X["x0"].map(codes).to_frame(),
        ),
        TIED_INTEGERS % 2,
    ),
}


@pytest.mark.parametrize("name", [*STATELESS_CASES, *STATEFUL_CASES])
def test_statelessness_is_detected(name):
    transformer, X = (STATELESS_CASES | STATEFUL_CASES)[name]
    record = TransformRecord(X, transformer.fit_transform(X))
    assert is_stateless_and_rowwise(transformer, record, None, {}) == (name in STATELESS_CASES)


def test_transformer_that_cannot_be_seeded_is_held_fixed():
    projection = FittedFunction(lambda X: np.random.default_rng().normal(size=(6, 3)), np.dot)
    X, y = FLOATS[:50], FLOATS["x0"][:50]
    explainer = InfluenceExplainer(make_pipeline(projection, Ridge())).fit(X, y)
    assert "random draw" in explainer.fixed_steps_["fittedfunction"]
    Z = explainer.estimator_[0].transform(X)
    expected = Ridge().fit(Z[1:], y[1:]).predict(Z) - Ridge().fit(Z, y).predict(Z)
    np.testing.assert_allclose(explainer.explain_prediction(X)[:, 0], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("select_columns", "expected_node_type"),
    [
        (lambda X: X.select_dtypes("number").columns, StandardScaler),
        (lambda X: X.columns[X.std() > 0.5], ColumnTransformer),
    ],
    ids=["by dtype", "by value"],
)
def test_column_selector_keeps_rules_unless_it_reads_values(select_columns, expected_node_type):
    model = make_pipeline(ColumnTransformer([("scale", StandardScaler(), select_columns)]), Ridge())
    graph = InfluenceExplainer(model).fit(FLOATS, FLOATS["x0"])._get_state().problem.graph
    assert [type(node.transformer) for node in graph.nodes] == [expected_node_type]
