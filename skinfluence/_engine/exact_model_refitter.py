"""`ExactModelRefitter`: fully converged refits of the final model, for any perturbation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from .._influence.approximator import NewtonApproximator
from .._influence.refit.base import Refitter
from .._objective.perturbation import Perturbation
from .._utils.typing import Array, IndexArray
from .quantities import Quantity


@dataclass(frozen=True, eq=False)
class ExactModelRefitter(Refitter):
    """Refits on fixed features. Unlike `ModelRefitter` it needs no steps, so it takes groups."""

    approximator: NewtonApproximator
    quantity: Quantity
    perturbation: Perturbation

    @property
    def refit_cost(self) -> float:
        return self.approximator.optimum.refit_cost

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        start = 0
        for values in self.approximator.iter_refit_summaries(
            self.perturbation[perturbation_indices], partial(_compute_entries, self.quantity)
        ):
            stop = start + values.shape[-1]
            yield perturbation_indices[start:stop], values
            start = stop


def _compute_entries(quantity: Quantity, perturbation: Perturbation, param_deltas: Array) -> Array:
    return quantity.compute_entries_from_params(param_deltas)
