"""Seeded random cases that cover a rule's table of options and input kinds."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing

from skinfluence._sklearn.pipeline.graph import TransformerGraph
from skinfluence._sklearn.pipeline.nodes import TransformerNode
from skinfluence._sklearn.pipeline.proxies import TransformRecord
from skinfluence._transformers.rules import build_transformer_rule
from skinfluence._transformers.rules.input_kinds import InputKind, find_input_kinds

TEST_ROW_COUNT = 6
# The errors with which scikit-learn rejects a combination of options and data.
REJECTION_ERRORS = (ValueError, TypeError, AttributeError, IndexError)


@dataclass(eq=False)
class RuleCase:
    """The `rule` of the last of `steps`, which are fitted on X and y."""

    steps: list
    X: object
    y: np.ndarray
    X_test: object
    feeds_linear_model: bool = False

    def __post_init__(self):
        self.nodes = [TransformerNode(str(k), clone(step)) for k, step in enumerate(self.steps)]
        X, X_test = deepcopy(self.X), self.X_test
        self.test_records = []
        for node in self.nodes:
            X = node.fit_transform(X, self.y)
            self.test_records.append(TransformRecord(X_test, node.transform(X_test)))
            X_test = self.test_records[-1].outputs
        TransformerGraph(self.nodes)
        self.rule = build_transformer_rule(self.nodes[-1], self.feeds_linear_model, False)
        self.original_records = deepcopy([node.training_record for node in self.nodes])

    def __repr__(self):
        return f"{self.steps} on {find_input_kinds(self.X)}, linear={self.feeds_linear_model}"

    def fit_without(self, dropped_indices):
        """Return scikit-learn's pipeline of `steps` and its outputs, without `dropped_indices`."""
        kept_indices = np.delete(np.arange(len(self.y)), dropped_indices)
        X = self.X.tocsr() if sparse.issparse(self.X) else self.X
        X = deepcopy(_safe_indexing(X, kept_indices))
        # The library defines the refit of float32 data as a fit in float64.
        X = X.astype(float) if getattr(X, "dtype", None) == np.float32 else X
        pipeline = make_pipeline(*(clone(node.unfitted_transformer) for node in self.nodes))
        pipeline.kept_indices = kept_indices
        with config_context(skip_parameter_validation=True):
            for _, step in pipeline.steps:
                X = step.fit_transform(X, self.y[kept_indices])
        return pipeline, X

    def assert_records_unchanged(self):
        for node, original_record in zip(self.nodes, self.original_records, strict=True):
            for actual, expected in zip(node.training_record, original_record, strict=True):
                if sparse.issparse(actual):
                    np.testing.assert_array_equal(actual.indices, expected.indices)
                    np.testing.assert_array_equal(actual.data, expected.data)
                else:
                    assert pd.DataFrame(actual).equals(pd.DataFrame(expected))


def make_unsorted_sparse(X, rng):
    """Return X as CSR with shuffled column indices, and some of its zeros stored."""
    rows, columns = np.nonzero((X != 0) | (rng.random(X.shape) < 0.05))
    order = np.lexsort((rng.random(len(rows)), rows))
    indptr = np.searchsorted(rows, np.arange(len(X) + 1))
    return sparse.csr_matrix((X[rows, columns][order], columns[order], indptr), X.shape)


def convert_to_kind(X, kind, rng):
    """Convert a float array to an input of `kind`. Integers and booleans cannot hold its NaNs."""
    is_missing = np.isnan(X)
    integers = np.nan_to_num(X).round().astype(rng.choice([np.int32, np.int64]))
    strings = np.char.add("c", integers.astype(str))
    match kind:
        case InputKind.FLOAT:
            return [X, X.astype(np.float32), pd.DataFrame(X), X.tolist()][rng.integers(4)]
        case InputKind.INTEGER:
            return integers
        case InputKind.BOOLEAN:
            return integers > 0
        case InputKind.OBJECT:
            return np.where(is_missing, [None, np.nan][rng.integers(2)], X.astype(object))
        case InputKind.STRING:
            frame = pd.DataFrame(strings, dtype="string")
            return [strings, frame, pd.DataFrame(strings).mask(is_missing)][rng.integers(3)]
        case InputKind.CATEGORICAL:
            return (
                pd.DataFrame([strings, integers][rng.integers(2)])
                .mask(is_missing)
                .astype("category")
            )
        case InputKind.NULLABLE:
            return pd.DataFrame(X).convert_dtypes()
        case InputKind.SPARSE:
            return make_unsorted_sparse([X, integers][rng.integers(2)], rng)


def list_option_values(transformer_class, options, examples):
    """Return each parameter's literal values in the table, plus `examples` for its classes."""
    values = {}
    for name, default in transformer_class().get_params().items():
        literals = [
            option
            for option in options[name]
            if option is not Callable and (not isinstance(option, type) or name == "dtype")
        ]
        values[name] = [value for value in literals if value is not object] + examples.get(name, [])
        assert len(literals) == len(options[name]) or name in examples, name
        if str(default) != "deprecated":
            values[name] = [value for value in values[name] if str(value) != "deprecated"]
    return values


def generate_cases(
    rule_class, transformer_class, examples, make_data, seed, kinds=None, min_count=0
):
    """Yield at least `min_count` supported cases, with each option value and input kind.

    `make_data` maps a generator and an input kind to X and y, including the test rows. Draws
    that scikit-learn rejects are skipped.
    """
    rng = np.random.default_rng(seed)
    values = list_option_values(
        transformer_class, rule_class.supported_options[transformer_class], examples
    )
    values["kind"] = sorted(kinds or rule_class.supported_input_kinds, key=lambda kind: kind.value)
    pending = {(name, index) for name in values for index in range(len(values[name]))}
    case_count = 0
    for _ in range(2000):
        if not pending and case_count >= min_count:
            return
        indices = {name: int(rng.integers(len(values[name]))) for name in values}
        indices.update([sorted(pending)[rng.integers(len(pending))]] if pending else [])
        params = {name: values[name][index] for name, index in indices.items()}
        X, y = make_data(rng, params.pop("kind"))
        X_train, X_test = (
            _safe_indexing(X, rows) for rows in np.split(np.arange(len(y)), [-TEST_ROW_COUNT])
        )
        transformer = transformer_class(**params)
        y = y[:-TEST_ROW_COUNT]
        try:
            probe = clone(transformer)
            probe.fit_transform(deepcopy(X_train), y)
            probe.transform(deepcopy(X_test))
        except REJECTION_ERRORS:
            continue
        case = RuleCase([transformer], X_train, y, X_test, bool(rng.integers(2)))
        if not rule_class.supports_transformer(case.nodes[-1]):
            continue
        pending -= set(indices.items())
        case_count += 1
        if not case.nodes[-1].fixed_reason:
            yield case
        case.assert_records_unchanged()
    raise AssertionError(f"No case for {[(name, values[name][k]) for name, k in pending]}")
