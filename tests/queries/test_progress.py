"""Progress output and keyboard interrupts in the explainer's methods."""

import _thread
import signal
from operator import methodcaller as call

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import load_dataset, make_logistic_regression
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

from skinfluence import InfluenceExplainer
from skinfluence._utils.parallel import ParallelExecutor

X, y, X_test, y_test = load_dataset("wine-scaled")
TEST_SET = X_test[:3], y_test[:3]
ROW_INDICES = np.arange(3)

METHOD_ARGUMENTS = {
    "explain": TEST_SET,
    "explain_prediction": TEST_SET[:1],
    "explain_params": [ROW_INDICES],
    "explain_metric": [X_test, np.max],
    "explain_groups": [*TEST_SET, [ROW_INDICES]],
    "explain_additions": [*TEST_SET, *TEST_SET],
    "explain_relabel": [*TEST_SET, ROW_INDICES, (y[ROW_INDICES] + 1) % 3],
    "top_influences": TEST_SET,
    "top_groups": [*TEST_SET, [ROW_INDICES]],
    "verify": TEST_SET,
    "refit_without": [ROW_INDICES],
    "smallest_flip": [X_test[:1]],
    "self_influence": [],
    "loo_predict": [],
    "s_test": TEST_SET,
    "inverse_hvp": [np.ones(3 * (X.shape[1] + 1))],
    "check": TEST_SET,
}


@pytest.mark.parametrize("method_name", METHOD_ARGUMENTS)
def test_method_shows_progress_only_when_verbose(method_name, capsys):
    for verbose in (0, 1):
        explainer = InfluenceExplainer(make_logistic_regression(), verbose=verbose).fit(X, y)
        capsys.readouterr()
        call(method_name, *METHOD_ARGUMENTS[method_name])(explainer)
        assert bool(capsys.readouterr().err) == bool(verbose)


def test_transformer_effects_show_progress(capsys):
    model = make_pipeline(PCA(3), make_logistic_regression())
    explainer = InfluenceExplainer(model, method="first_order", verbose=1).fit(X, y)
    explainer.explain(*TEST_SET)
    assert "Transformer effects: 100%" in capsys.readouterr().err


def test_parallel_map_yields_results_before_all_tasks_start(capsys):
    started_tasks = []
    results = ParallelExecutor(2, verbose=1).map_with_progress(
        lambda i: started_tasks.append(i) or i, range(41), "Tasks"
    )
    assert next(results) == 0
    assert len(started_tasks) < 41
    assert list(results) == list(range(1, 41))
    assert "41/41" in capsys.readouterr().err


@pytest.mark.parametrize("method_name", METHOD_ARGUMENTS)
def test_keyboard_interrupt_leaves_explainer_consistent(method_name, monkeypatch):
    explainer, reference_explainer = (
        InfluenceExplainer(make_logistic_regression(), verbose=1).fit(X, y) for _ in range(2)
    )
    # A process started in the background inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("tqdm.tqdm.update", lambda *_: _thread.interrupt_main())
            call(method_name, *METHOD_ARGUMENTS[method_name])(explainer)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert_allclose(
        explainer.explain(*TEST_SET), reference_explainer.explain(*TEST_SET), atol=1e-10
    )
