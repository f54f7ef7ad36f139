"""`PipelineRefitter`: exact entries from cached refits of the transformers and the model."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._analysis.functionals import Functional
from .._influence.refit.base import Refitter
from .._optimize.errors import NoOptimumError
from .._transformers.dataset_edit import DatasetEdit
from .._transformers.pipeline_fitter import EXACT_REFIT_TOL, PipelineFitter, RefittedPredictor
from .._transformers.warm_start import WarmStart
from .._utils.memory import generate_batches
from .._utils.typing import Array, IndexArray
from .._utils.warning_filters import suppress_warnings
from .edits import EditSet
from .quantities import Quantity

# What scikit-learn, pandas and SciPy raise for data on which a transformer is undefined.
_TRANSFORMER_ERRORS = (ValueError, LookupError, ArithmeticError)


class RefitOutcome(NamedTuple):
    """The entries of one edit, or else the exception that its refit raised."""

    entries: Array | None
    error: Exception | None = None

    def get_entries(self, edit: DatasetEdit) -> Array:
        """Return the entries, or raise the error with the edit that caused it."""
        if isinstance(self.error, NoOptimumError):
            raise self.error
        if self.entries is None:
            raise ValueError(
                f"The estimator cannot be refitted and evaluated {_describe_edit(edit)}: "
                f"{type(self.error).__name__}: {self.error}\n"
                "Configure the transformer to accept that data, such as an unseen category, or fit "
                "it first and wrap it in FrozenEstimator."
            ) from self.error
        return self.entries


class _RefitTask(NamedTuple):
    """Everything that a worker needs to refit and evaluate an edit."""

    fitter: PipelineFitter
    quantity: Quantity
    tol: float
    uses_shortcuts: bool
    warm_start: WarmStart
    # The functional's values in a refit on the unedited data, (t, ...). They differ from those of
    # the original fit only by rounding, but one row's effect can be as small.
    baseline_values: Array


class PipelineRefitter(Refitter):
    """Computes `quantity` after each of `edits`, by refits to a relative error `tol`.

    Unless `uses_shortcuts`, each transformer is cloned and fitted, and no earlier refit is reused.
    """

    def __init__(
        self,
        quantity: Quantity,
        edits: EditSet,
        tol: float = EXACT_REFIT_TOL,
        uses_shortcuts: bool = True,
    ) -> None:
        self.state = edits.state
        self.fitter = PipelineFitter(
            self.state.sensitivity_analyzer, quantity.functional.evaluation_set
        )
        self.quantity = quantity
        self.edits = edits
        self.tol = tol
        self.uses_shortcuts = uses_shortcuts
        # The size of one cache entry in floats, once it is known.
        self._entry_float_count = 0

    @property
    def refit_cost(self) -> float:
        return self.fitter.refit_cost

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        edits = [self.edits.build_edit(index) for index in perturbation_indices.tolist()]
        for k, outcome in enumerate(self.iter_outcomes(edits)):
            yield perturbation_indices[[k]], outcome.get_entries(edits[k])[..., None]

    def iter_outcomes(self, edits: Sequence[DatasetEdit]) -> Iterator[RefitOutcome]:
        """Yield the outcome of each of `edits`, in order. They need not belong to `self.edits`."""
        executor = self.state.executor.with_progress_if_slow()
        if executor.n_workers == 1 or len(edits) < 2:
            for edit in executor.iterate_with_progress(edits, "Pipeline refits"):
                yield self._compute_outcome_with_cache(edit)
            return
        # Sending each refit back from its worker would cost more than the cache saves.
        compute_outcome = partial(_compute_outcome, self._task)
        for batch in generate_batches(len(edits), self._task.baseline_values.size):
            with suppress_warnings():
                outcomes = list(
                    executor.map_with_progress(
                        compute_outcome, edits[batch], "Pipeline refits", None
                    )
                )
            yield from outcomes

    @cached_property
    def _task(self) -> _RefitTask:
        functional = self.quantity.functional
        baseline_refit = self.fitter.fit_edited_data(
            DatasetEdit(self.state.n_samples),
            functional.evaluation_set.trace if self.uses_shortcuts else None,
        )
        return _RefitTask(
            self.fitter,
            self.quantity,
            self.tol,
            self.uses_shortcuts,
            self.fitter.build_warm_start_from_baseline(baseline_refit),
            _evaluate_functional(functional, baseline_refit.predictor),
        )

    def _compute_outcome_with_cache(self, edit: DatasetEdit) -> RefitOutcome:
        cache = self.state.predictor_cache
        key = edit.dropped_indices.tobytes(), self.tol, self.fitter.upcasts_float32
        is_cacheable = self.uses_shortcuts and edit.new_targets is None
        if is_cacheable and key in cache:
            return _evaluate_edit(self._task, edit, cache[key])[0]
        outcome, predictor = _evaluate_edit(self._task, edit, None)
        if is_cacheable and predictor is not None and predictor.is_reusable:
            self._entry_float_count = self._entry_float_count or predictor.count_stored_floats()
            cache.store_refit(key, predictor, self._entry_float_count)
        return outcome


def _describe_edit(edit: DatasetEdit) -> str:
    if edit.added_trace is not None:
        return f"with the new rows at positions {edit.added_trace.row_indices}"
    if len(edit.relabeled_indices):
        return f"with a new label at position {edit.relabeled_indices[0]}"
    positions = np.array2string(edit.dropped_indices, separator=", ", threshold=10)
    return f"without the training rows at positions {positions}"


def _compute_outcome(task: _RefitTask, edit: DatasetEdit) -> RefitOutcome:
    return _evaluate_edit(task, edit, None)[0]


def _evaluate_edit(
    task: _RefitTask, edit: DatasetEdit, predictor: RefittedPredictor | None
) -> tuple[RefitOutcome, RefittedPredictor | None]:
    """Evaluate the quantity after `edit`, first refitting if `predictor` is None."""
    functional, baseline_values = task.quantity.select_test_rows(edit, task.baseline_values)
    try:
        if predictor is None:
            test_trace = functional.evaluation_set.trace if task.uses_shortcuts else None
            refit = task.fitter.fit_edited_data(edit, test_trace, task.tol, task.warm_start)
            predictor = refit.predictor
        values = _evaluate_functional(functional, predictor)
    except (NoOptimumError, *_TRANSFORMER_ERRORS) as error:
        return RefitOutcome(None, error), None
    return RefitOutcome(task.quantity.compute_entries(values, baseline_values)), predictor


def _evaluate_functional(functional: Functional, predictor: RefittedPredictor) -> Array:
    """Evaluate `functional` on the test predictions of `predictor`, (t, ...)."""
    raw_prediction = predictor.compute_raw_predictions(functional.evaluation_set)
    return functional.compute_value(predictor.prediction_map, raw_prediction)[..., 0]
