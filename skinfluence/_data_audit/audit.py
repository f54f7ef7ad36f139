"""The public function `audit_data`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.utils import get_tags

from .._audit.cells.columns import MIN_ROWS
from .._audit.cells.feature_issues import find_feature_issues
from .._audit.duplicates.search import find_duplicates
from .._cleaning.class_noise.prior import NoiseKind, check_noise_kind
from .._explainer.view import ExplainerView
from .._sklearn.inputs import count_rows
from .._utils.tables import import_optional_dependency
from .._utils.typing import Data, Estimator, Frame
from . import findings
from .comparison import MIN_RELATIVE_GAIN, select_test_rows
from .effects import Effect, measure_effect
from .evidence import AuditedData, build_evidence
from .model_checks import ModelChecks, fit_explainer
from .outcomes import Outcome, run_step
from .report import AuditEntry, AuditReport

_REPAIR_NOTE = (
    "Labels and slices were checked on a copy of the table with estimates in place of {:,} suspect "
    "cells, which would mask other faults. Any change in loss is for the table as it is."
)
_FEW_ROWS_NOTE = f"With under {MIN_ROWS} training rows, this check misses most faults."


def audit_data(
    estimator: Estimator,
    X: Data,
    y: Data,
    *,
    X_test: Data = None,
    y_test: Data = None,
    metadata: Data = None,
    noise: NoiseKind = "any",
    n_jobs: int | None = None,
) -> AuditReport:
    """Check training data for wrong labels, bad cells, copies and harmful slices.

    Each finding is measured by a refit without its rows, on the test rows that have no copy in the
    training set. Harmful cells can mask other faults, so the labels and slices are checked on a
    copy in which those are repaired. The result is deterministic, and no argument is modified.

    Parameters
    ----------
    estimator : estimator
        Any classifier or regressor, with its preprocessing. Copies of it are fitted.
    X : array-like, frame or sparse matrix
        Training rows, in any form that the estimator takes. Cells are best checked in a table
        that is not yet encoded or scaled.
    y : array-like of shape (n_train,) or (n_train, n_outputs)
        Training labels or targets.
    X_test, y_test : array-like, default=None
        Test rows and their trusted labels. Without them, no slice is searched and no finding is
        measured. `X_test` alone is only searched for copies.
    metadata : frame, Series, array-like or dict of columns, default=None
        Training columns that the model does not see, such as the source, for the slices.
    noise : {"any", "random"}, default="any"
        As in `InfluenceExplainer.label_issues`. Use "random" for labels that are outcomes.
    n_jobs : int, default=None
        The number of joblib workers for the refits.

    Returns
    -------
    AuditReport
        The ranked ``summary`` and each check's table. It displays in a notebook, and
        ``to_html(path)`` writes it to a file. Both contain training rows.

    See Also
    --------
    find_feature_issues : The check of cells.
    find_duplicates : The check for copies.
    InfluenceExplainer.label_issues : The check of labels.
    InfluenceExplainer.find_harmful_slices : The search for slices.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from skinfluence import audit_data
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(50, 5, size=(600, 4))
    >>> y = X.sum(axis=1) + rng.normal(size=600)
    >>> X[[3, 40, 200], 2] = -999
    >>> report = audit_data(Ridge(), X[:400], y[:400], X_test=X[400:], y_test=y[400:])
    >>> report.summary.query("check == 'feature_issues'")[["size", "status"]].to_numpy()
    array([[3, 'harmful']], dtype=object)
    """
    import_optional_dependency("pandas")
    check_noise_kind(noise)
    if X_test is None and y_test is not None:
        raise ValueError("y_test is given without X_test. Pass both, or neither.")
    explainer = fit_explainer(estimator, X, y, n_jobs)
    view = ExplainerView(explainer)
    fixed_steps = list(explainer.fixed_steps_)
    view.check_metadata(metadata)
    if y_test is not None:
        # Invalid test rows are the caller's error, and not a reason to skip a check.
        view.compute_mean_loss(X_test, y_test)

    duplicates = run_step(partial(find_duplicates, X, y, X_test=X_test))
    cells = run_step(partial(_find_cell_issues, estimator, X))
    comparison, trusted_rows = select_test_rows(view, X_test, y_test, duplicates, cells)
    test_rows = comparison.result
    notes = [] if test_rows is None else list(comparison.notes)
    data = AuditedData(X, view.labels, view.index, X_test, view.is_classifier)
    build_entries = partial(_build_entries, view, data, comparison)
    entries = build_entries("feature_issues", cells, findings.list_cell_findings)

    checks = ModelChecks(estimator, X, y, n_jobs, explainer, np.zeros(0, np.intp))
    if (masking_cells := _select_masking_cells(entries)) is not None:
        checks = checks.with_repaired_cells(masking_cells)
        notes.append(_REPAIR_NOTE.format(len(masking_cells)))
    labels = run_step(partial(checks.find_label_issues, noise, trusted_rows))
    slices = comparison
    if trusted_rows is not None:
        checks = checks.with_repaired_targets(labels.result)
        slices = run_step(partial(checks.find_slices, trusted_rows, metadata))
    if view.n_train < MIN_ROWS:
        labels, slices = (
            step._replace(notes=(*step.notes, _FEW_ROWS_NOTE)) for step in (labels, slices)
        )
    slice_entries = build_entries("slices", slices, findings.list_slice_findings)
    if trusted_rows is not None and slice_entries[0].finding is not None:
        if checks.is_repaired:
            repaired_loss = ExplainerView(checks.explainer).compute_mean_loss(*trusted_rows)
            slice_entries = [_mark_masked_slice(entry, repaired_loss) for entry in slice_entries]
        changes = [entry.effect.change_if_removed for entry in slice_entries]
        slices = Outcome(slices.result.assign(change_if_removed=changes))
    list_duplicates = partial(findings.list_duplicate_findings, train_count=view.n_train)
    entries += slice_entries
    entries += build_entries("duplicates", duplicates, list_duplicates)
    entries += build_entries("label_issues", labels, findings.list_label_findings)
    return AuditReport(
        label_issues=labels.result,
        feature_issues=cells.result,
        duplicates=duplicates.result,
        slices=slices.result,
        test_loss=np.nan if test_rows is None else test_rows.mean_loss,
        train_count=view.n_train,
        test_count=0 if test_rows is None else count_rows(test_rows.y),
        fixed_steps=fixed_steps,
        notes=notes,
        entries=sorted(entries, key=AuditEntry.get_sort_key),
    )


def _select_masking_cells(cell_entries: list[AuditEntry]) -> Frame | None:
    """Return the suspect cells, except in columns whose finding is measured and shows no harm."""
    tables = [
        entry.finding.details
        for entry in cell_entries
        if entry.finding is not None and entry.effect.status != "no harm shown"
    ]
    return import_optional_dependency("pandas").concat(tables) if tables else None


def _mark_masked_slice(entry: AuditEntry, repaired_loss: float) -> AuditEntry:
    """Update the status of a slice that was found on repaired data, and harms only that."""
    assert entry.finding is not None
    repaired_gain = -entry.finding.details["change_if_removed"].iloc[0]
    if entry.effect.status != "no harm shown" or repaired_gain <= MIN_RELATIVE_GAIN * repaired_loss:
        return entry
    return replace(entry, effect=entry.effect._replace(status="harmful after repair"))


def _find_cell_issues(estimator: Estimator, X: Data) -> Frame:
    if get_tags(estimator).input_tags.pairwise:
        raise ValueError("X is a precomputed kernel. Pass the features to find_feature_issues.")
    if len(getattr(X, "shape", None) or np.asarray(X[:1], object).shape) == 1:
        raise ValueError("X has one value per row, such as a text, so it has no cells to check.")
    return find_feature_issues(X)


def _build_entries(
    view: ExplainerView,
    data: AuditedData,
    comparison: Outcome,
    check: str,
    outcome: Outcome,
    list_findings: Callable[[Frame], list[findings.Finding]],
) -> list[AuditEntry]:
    """Return one entry per finding of a check, or one that says why it has none."""
    if outcome.result is None:
        return [AuditEntry(check, Effect("not run"), outcome.notes)]
    entries = []
    for finding in list_findings(outcome.result):
        measured = comparison
        if comparison.result is not None:
            measured = run_step(partial(measure_effect, view, finding, comparison.result))
        effect = measured.result or Effect("not measured")
        notes = outcome.notes + measured.notes
        entries.append(AuditEntry(check, effect, notes, finding, build_evidence(finding, data)))
    empty_effect = Effect("inconclusive" if outcome.notes else "nothing found")
    return entries or [AuditEntry(check, empty_effect, outcome.notes)]
