"""An optimum whose final iterations and inverse Hessian are computed on first use."""

from .._linalg.inverse_config import InverseConfig
from .._utils.parallel import ParallelExecutor
from .approximate import ApproximateOptimum
from .minimize import complete_minimization
from .optimum import Optimum


class LazyOptimum:
    """There is no lock: threads that both complete the minimization get equal optima."""

    def __init__(self, state: ApproximateOptimum | Optimum, inverse_config: InverseConfig) -> None:
        self._state = state
        self._inverse_config = inverse_config

    def get_optimum(self, executor: ParallelExecutor) -> Optimum:
        state = self._state
        if isinstance(state, ApproximateOptimum):
            with executor.show_task_progress("Optimum"):
                state = complete_minimization(state, self._inverse_config)
            # This releases the approximate inverse.
            self._state = state
        return state
