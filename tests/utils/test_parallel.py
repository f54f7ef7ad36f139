"""Parallel backends and concurrent queries, against serial execution."""

import _thread
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from distributed import Client, LocalCluster, get_task_stream
from joblib import cpu_count, parallel_config
from numpy.testing import assert_allclose
from reference import load_dataset, make_logistic_regression
from threadpoolctl import threadpool_info, threadpool_limits

from skinfluence import InfluenceExplainer, LiSSA
from skinfluence._utils.parallel import ParallelExecutor

X, y, X_test, y_test = load_dataset("cancer-scaled")


def compute_results(**params):
    explainer = InfluenceExplainer(make_logistic_regression(), **params).fit(X, y)
    lissa = InfluenceExplainer(
        make_logistic_regression(), solver="lissa", random_state=0, **params
    ).fit(X, y)
    return [
        explainer.explain(X_test, y_test),
        explainer.top_influences(X_test, y_test)["change_if_removed"],
        explainer.verify(X_test, y_test).actual,
        lissa.explain(X_test, y_test),
    ]


def assert_all_close(actual, expected):
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert_allclose(actual_result, expected_result, atol=1e-10)


def count_blas_threads(_=None):
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


class PickleCounter:
    count = 0

    def __reduce__(self):
        PickleCounter.count += 1
        return PickleCounter, ()


@pytest.fixture
def client():
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("backend", ["threading", "loky"])
@pytest.mark.slow
def test_parallel_backends_match_serial_results(backend):
    with parallel_config(backend=backend):
        assert_all_close(compute_results(n_jobs=2), compute_results())


@pytest.mark.slow
def test_dask_matches_serial_results_and_uses_both_workers(client):
    with parallel_config(backend="dask"), get_task_stream(client) as stream:
        actual = compute_results()
        assert list(ParallelExecutor(None).map_with_progress(count_blas_threads, [0, 1], "")) == [
            1,
            1,
        ]
    assert_all_close(actual, compute_results())
    assert len({process_item["worker"] for process_item in stream.data}) == 2


@pytest.mark.slow
def test_data_is_sent_once_per_worker():
    PickleCounter.count = 0
    with parallel_config(backend="loky"):
        results = list(
            ParallelExecutor(2).map_with_progress(
                partial(lambda data, item: item, PickleCounter()), range(20), ""
            )
        )
    assert (results, PickleCounter.count) == (list(range(20)), 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_dask_recovers_from_worker_shutdown(client):
    lissa = LiSSA(depth=40_000, scale=30, batch_size=1, repeats=2)
    explainer = InfluenceExplainer(make_logistic_regression(), solver=lissa, random_state=0).fit(
        X, y
    )
    expected, closed_workers = explainer.explain(X_test, y_test), []

    def close_busy_worker():
        for _ in range(3000):
            if busy_workers := [worker for worker, tasks in client.processing().items() if tasks]:
                nanny = next(
                    candidate
                    for candidate in client.cluster.workers.values()
                    if candidate.worker_address == busy_workers[0]
                )
                client.sync(nanny.close)
                return closed_workers.append(busy_workers[0])
            time.sleep(0.01)

    closer_thread = threading.Thread(target=close_busy_worker)
    closer_thread.start()
    with parallel_config(backend="dask"):
        actual = explainer.explain(X_test, y_test)
    closer_thread.join()
    assert closed_workers and closed_workers[0] not in client.nthreads()
    assert_allclose(actual, expected, atol=1e-12)


def test_blas_threads_are_divided_among_workers_and_restored():
    with threadpool_limits(cpu_count()):
        initial_thread_count = count_blas_threads()
        assert max(ParallelExecutor(2).map_with_progress(count_blas_threads, [0, 1], "")) <= max(
            1, cpu_count() // 2
        )
        assert count_blas_threads() == initial_thread_count


@pytest.mark.parametrize("solver", ["auto", "cg", "lissa"])
def test_concurrent_queries_match_serial_results(solver):
    def run_queries(explainer, row_index):
        test_data = X_test[row_index : row_index + 3], y_test[row_index : row_index + 3]
        return (
            explainer.explain(*test_data),
            explainer.loo_predict("predict_proba"),
            explainer.explain_groups(*test_data, [[row_index]]),
        )

    shared_explainer, serial_explainer = (
        InfluenceExplainer(make_logistic_regression(), solver=solver, random_state=0).fit(X, y)
        for _ in range(2)
    )
    with ThreadPoolExecutor(4) as pool:
        for row_index, actual in enumerate(
            pool.map(partial(run_queries, shared_explainer), range(8))
        ):
            assert_all_close(actual, run_queries(serial_explainer, row_index))


@pytest.fixture
def default_sigint_handler():
    """Install the default SIGINT handler, since a background process inherits SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_keyboard_interrupt_cancels_pending_items(n_jobs):
    started_items = []

    def process_item(item):
        started_items.append(item)
        if item == 3:
            _thread.interrupt_main()
        time.sleep(0.02)

    with pytest.raises(KeyboardInterrupt):
        list(ParallelExecutor(n_jobs).map_with_progress(process_item, range(400), ""))
    time.sleep(0.2)
    started_count = len(started_items)
    time.sleep(0.2)
    assert len(started_items) == started_count < 200


@pytest.mark.parametrize(("delay_seconds", "is_shown"), [(0.0, True), (3600.0, False)])
def test_slow_task_shows_progress_without_verbose(delay_seconds, is_shown, monkeypatch, capsys):
    monkeypatch.setattr("skinfluence._utils.parallel._SLOW_TASK_SECONDS", delay_seconds)
    executor = ParallelExecutor().with_progress_if_slow()
    assert list(executor.map_with_progress(abs, [-1, -2], "Refits")) == [1, 2]
    assert ("Refits" in capsys.readouterr().err) == is_shown
