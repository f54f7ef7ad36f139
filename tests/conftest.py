import matplotlib
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from skinfluence._influence.refit import deltas

matplotlib.use("Agg")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """Limit BLAS to one thread, because the tests already run in two processes."""
    import scipy.linalg  # noqa: F401

    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def seed_global_generator():
    """Seed NumPy's global generator, which estimators with random_state=None use."""
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture
def get_refit_count(monkeypatch):
    """Return a function that counts the rows refitted so far to refine an estimate."""
    batch_sizes, original_function = [], deltas._compute_batch_deltas

    def count_and_compute_deltas(steps, tol, perturbation_indices):
        batch_sizes.append(len(perturbation_indices))
        return original_function(steps, tol, perturbation_indices)

    monkeypatch.setattr(deltas, "_compute_batch_deltas", count_and_compute_deltas)
    return lambda: sum(batch_sizes)
