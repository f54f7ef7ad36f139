"""Compare the explainer with refits for every row, behind each transformer of four libraries.

A draw combines a transformer, random options, an input format, optional neighboring steps and a
model. Combinations that scikit-learn itself cannot fit are redrawn. The refit budgets are reduced
to those of a large problem, so that the rules and the group test are used on 120 rows.
"""

import argparse
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
from measure import print_header, print_row
from pipeline_sweep import run_and_record_outcome
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.utils import check_array
from threadpoolctl import threadpool_limits
from transformer_catalog import LIBRARIES, list_transformer_classes, sample_transformer
from transformer_inputs import INPUT_BUILDERS, TEST_ROW_COUNT

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._engine.correction import TransformerCorrection
from skinfluence._sklearn.seeding import build_target_encoder_splitter

SEED, DRAW_COUNT, ROW_COUNT = 2027, 1000, 120
MAX_ATTEMPTS_PER_DRAW = 200
# A draw whose single fit takes longer is skipped, since the reference needs one fit per row.
MAX_FIT_SECONDS = 0.04
# On larger features, such as raw timestamps, scikit-learn's own solvers do not converge.
MAX_FEATURE_MAGNITUDE = 1e7
TOLERANCE_BY_CALL = {"`explain_prediction`": 0.03, "`top_influences`": 0.02, "`loo_predict`": 0.03}
UPSTREAM_STEPS = [None, None, None, None, SimpleImputer(), StandardScaler(), CountVectorizer()]
DOWNSTREAM_STEPS = [
    None,
    None,
    StandardScaler(with_mean=False),
    SimpleImputer(),
    make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ),
]
MODELS = [Ridge(tol=1e-13), Ridge(tol=1e-13), LogisticRegression(solver="newton-cg", tol=1e-11)]


@dataclass
class Draw:
    pipeline: Pipeline
    input_name: str
    X: object
    y: np.ndarray
    X_test: object

    def __str__(self):
        steps = [step for _, step in self.pipeline.steps]
        return " ".join(f"{self.input_name}: {steps}".split())


def select_rows(data, row_indices):
    if isinstance(data, list):
        return [data[index] for index in row_indices]
    return getattr(data, "iloc", data)[row_indices]


def predict_scores(pipeline, X):
    # A transformer with copy=False modifies its input.
    return (pipeline.decision_function if is_classifier(pipeline) else pipeline.predict)(
        deepcopy(X)
    )


def choose_one(rng, options):
    return options[rng.integers(len(options))]


def sample_draw(cls, rng, row_count):
    """Return a `Draw` with a transformer of class `cls`; None if no attempt could be fitted."""
    for _ in range(MAX_ATTEMPTS_PER_DRAW):
        build_input = choose_one(rng, INPUT_BUILDERS)
        X, signal = build_input(rng, row_count + TEST_ROW_COUNT)
        y = (signal / signal.std() + 0.7 * rng.normal(size=len(signal)))[:row_count]
        model = choose_one(rng, MODELS)
        if is_classifier(model):
            y = 1 * (y > np.quantile(y, 0.7))
        X_train, X_test = (
            select_rows(X, indices) for indices in np.split(np.arange(len(signal)), [row_count])
        )
        try:
            steps = {
                "upstream": choose_one(rng, UPSTREAM_STEPS),
                "step": sample_transformer(cls, rng),
                "downstream": choose_one(rng, DOWNSTREAM_STEPS),
                "model": model,
            }
            pipeline = clone(Pipeline([item for item in steps.items() if item[1] is not None]))
            fitted = clone(pipeline).fit(X_train, y)
            scores = predict_scores(fitted, X_test)
            magnitude = np.abs(check_array(fitted[:-1].transform(X_test), accept_sparse=True)).max()
        # An invalid option or input can raise anything.
        except Exception:
            continue
        if scores.shape == (TEST_ROW_COUNT,) and magnitude < MAX_FEATURE_MAGNITUDE:
            return Draw(pipeline, build_input.__name__.removeprefix("make_"), X_train, y, X_test)
    return None


def compute_reference(draw, explainer):
    """Refit without each row, and return the changes in the test rows' and its own prediction.

    Nystroem's landmarks and TargetEncoder's folds are held fixed. The shapes are (t, n) and (n,).
    The row's own prediction is NaN if the refit rejects that row. Raise if two equal fits differ.
    """
    pipeline = clone(draw.pipeline)
    # In float32, the model's rounding error would be comparable to a row's effect.
    to_float64 = partial(check_array, accept_sparse=True, dtype=np.float64)
    pipeline.steps.insert(-1, ("float64", FunctionTransformer(to_float64)))
    fitted_step = explainer.estimator_["step"]
    row_count = len(draw.y)
    fold_indices = np.zeros(row_count, int)
    if isinstance(fitted_step, TargetEncoder):
        splitter = build_target_encoder_splitter(fitted_step, draw.y, fitted_step.random_state)
        for fold, (_, indices) in enumerate(splitter.split(fold_indices, draw.y)):
            fold_indices[indices] = fold
    elif isinstance(fitted_step, Nystroem) and fitted_step.n_components < row_count:
        pipeline.set_params(step=FrozenEstimator(fitted_step))

    def refit(kept_indices):
        refitted = clone(pipeline)
        if isinstance(fitted_step, TargetEncoder):
            refitted.set_params(step__cv=PredefinedSplit(fold_indices[kept_indices]))
        return refitted.fit(select_rows(draw.X, kept_indices), draw.y[kept_indices])

    all_indices = np.arange(row_count)
    baseline, repeated_baseline = refit(all_indices), refit(all_indices)
    np.testing.assert_allclose(
        *(predict_scores(fit, draw.X_test) for fit in (baseline, repeated_baseline)), atol=1e-9
    )
    test_deltas = np.empty((TEST_ROW_COUNT, row_count))
    own_scores = np.full(row_count, np.nan)
    for index in all_indices:
        refitted = refit(np.delete(all_indices, index))
        test_deltas[:, index] = predict_scores(refitted, draw.X_test)
        try:
            own_scores[index] = predict_scores(refitted, select_rows(draw.X, [index]))[0]
        except Exception:
            continue
    test_deltas -= predict_scores(baseline, draw.X_test)[:, None]
    return test_deltas, own_scores, predict_scores(baseline, draw.X)


@contextmanager
def reduce_refit_budgets():
    """Leave only the budget for meeting the tolerance. Yield the list of corrections created."""
    corrections = []
    initialize = TransformerCorrection.__init__

    def record_correction(correction, *args):
        initialize(correction, *args)
        corrections.append(correction)

    with ExitStack() as stack:
        for owner, name, value in [
            (Budget, "pipeline_flops_beyond_target", 0.0),
            (TransformerCorrection, "__init__", record_correction),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield corrections


def evaluate_draw(draw):
    """Return a `CallOutcome` per call, and whether ``explain_prediction`` refitted every row."""
    explainer = InfluenceExplainer(draw.pipeline, random_state=0)
    fitted, fit_outcome = run_and_record_outcome("`fit`", partial(explainer.fit, draw.X, draw.y))
    if fitted is None:
        return [fit_outcome], False
    method = "decision_function" if is_classifier(draw.pipeline) else "predict"
    calls = [
        partial(explainer.explain_prediction, draw.X_test),
        partial(explainer.top_influences, draw.X_test, k=5),
        partial(explainer.loo_predict, method),
    ]
    with reduce_refit_budgets() as corrections:
        results = [
            run_and_record_outcome(*pair) for pair in zip(TOLERANCE_BY_CALL, calls, strict=True)
        ]
    is_all_refitted = bool(corrections) and not corrections[0].is_pending.any()
    outcomes = [outcome for _, outcome in results]
    try:
        with config_context(skip_parameter_validation=True):
            reference = compute_reference(draw, explainer)
    except Exception as error:
        for outcome in outcomes:
            if outcome.status != "crash":
                outcome.status = "no reference"
                outcome.failure_reason = f"scikit-learn's refit: {type(error).__name__}"
        return outcomes, is_all_refitted
    for result, outcome in results:
        if result is not None:
            outcome.relative_error = compute_call_error(outcome.call_name, result, *reference)
            if np.isnan(outcome.relative_error):
                outcome.status = "no reference"
            elif outcome.relative_error > TOLERANCE_BY_CALL[outcome.call_name]:
                outcome.status = "warned error" if outcome.has_warning else "silent error"
    return outcomes, is_all_refitted


def compute_call_error(call_name, result, test_deltas, own_scores, baseline_scores):
    """Return the relative error of `result`, as docs/meaning.md defines it for that call."""
    # Smaller changes are the rounding error of the reference.
    floor = 1e-7 * np.abs(baseline_scores).max() + 1e-12
    if call_name == "`top_influences`":
        actual = result["change_if_removed"].to_numpy().reshape(TEST_ROW_COUNT, -1)
        positions = result["position"].to_numpy().reshape(actual.shape)
        listed = np.take_along_axis(test_deltas, positions, axis=1)
        largest = -np.sort(-np.abs(test_deltas), axis=1)[:, : actual.shape[1]]
        errors = np.maximum(np.abs(actual - listed), np.abs(np.abs(actual) - largest))
        return float(np.max(errors / np.maximum(largest, 100 * floor)))
    if call_name == "`loo_predict`":
        errors = result - own_scores
        min_norm = 0.03 * np.linalg.norm(baseline_scores - baseline_scores.mean())
        norm = max(np.linalg.norm(own_scores - baseline_scores), min_norm)
    else:
        errors, norm = result - test_deltas, np.linalg.norm(test_deltas)
    if not np.isfinite(result).all():
        return np.inf
    return float(np.linalg.norm(errors) / max(norm, 100 * floor))


def run_draw(seed, draw_index, row_count=ROW_COUNT, max_fit_seconds=MAX_FIT_SECONDS):
    """Return the transformer's class, the `Draw` or None, and the result of `evaluate_draw`.

    Consecutive indices cycle through all classes. The result is None if the draw is skipped.
    """
    classes = [cls for library in LIBRARIES for cls in list_transformer_classes(library)]
    cls = classes[draw_index % len(classes)]
    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        draw = sample_draw(cls, np.random.default_rng([seed, draw_index]), row_count)
        if draw is None:
            return cls, None, None
        start = time.process_time()
        clone(draw.pipeline).fit(draw.X, draw.y)
        if time.process_time() - start > max_fit_seconds:
            return cls, draw, None
        return cls, draw, evaluate_draw(draw)


def run_transformer_sweep(seed=SEED, draw_indices=range(DRAW_COUNT), row_count=ROW_COUNT):
    counts_by_library = defaultdict(Counter)
    worst_error_by_library = defaultdict(float)
    is_tested_by_name = defaultdict(bool)
    for draw_index in draw_indices:
        cls, draw, result = run_draw(seed, draw_index, row_count)
        library = cls.__module__.partition(".")[0]
        counts = counts_by_library[library]
        is_tested_by_name[f"{library}.{cls.__name__}"] |= result is not None
        if result is None:
            counts["not fitted" if draw is None else "too slow"] += 1
            continue
        outcomes, is_all_refitted = result
        counts.update(["draws", *["partly refitted"] * (not is_all_refitted)])
        for outcome in outcomes:
            counts[outcome.status] += 1
            if outcome.status in ("within", "silent error") and not outcome.has_warning:
                worst_error = worst_error_by_library[library]
                worst_error_by_library[library] = np.fmax(worst_error, outcome.relative_error)
            if outcome.status != "within" and "leak" not in outcome.failure_reason:
                print(draw_index, draw, outcome, sep="; ", file=sys.stderr, flush=True)
    columns = (
        *("draws", "partly refitted", "not fitted", "too slow"),
        *("within", "silent error", "warned error", "rejected", "crash", "no reference"),
    )
    print_header("Library", *map(str.capitalize, columns), "Worst unwarned")
    for library, counts in counts_by_library.items():
        print_row(library, *(counts[name] for name in columns), worst_error_by_library[library])
    print("\nNever tested:", *(name for name, tested in is_tested_by_name.items() if not tested))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--draws", type=int, default=DRAW_COUNT)
    parser.add_argument("--rows", type=int, default=ROW_COUNT)
    parser.add_argument("indices", nargs="*", type=int, help="run only these draws")
    args = parser.parse_args()
    with threadpool_limits(1):
        run_transformer_sweep(args.seed, args.indices or range(args.draws), args.rows)
