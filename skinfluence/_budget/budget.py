"""FLOP budgets for inverses, refits and other computations.

All amounts are in the FLOPs that `_linalg.cost` counts. Every multiplier is a heuristic, chosen
on the benchmark suites ``first``, ``every-row`` and ``calls``. In the docstrings, the
*tolerance* is ``MAX_RELATIVE_ERROR`` and the *target* is ``TARGET_RELATIVE_ERROR``, from
`_influence.result`.
"""

from dataclasses import dataclass
from typing import Self

from .._linalg import cost
from .._objective.hessian import Hessian


@dataclass(frozen=True)
class Budget:
    """The FLOP budgets for an estimator whose own ``fit`` costs `fit_cost`.

    There are four base budgets, and most others are multiples of them. Each has a constant
    floor, which corresponds to an acceptable latency for its purpose.
    """

    fit_cost: float

    @classmethod
    def from_hessian(cls, hessian: Hessian) -> Self:
        return cls(cost.estimate_fit_cost(hessian))

    # The four base budgets.

    @property
    def negligible_flops(self) -> float:
        """The budget for accuracy beyond the tolerance: about 0.04 seconds."""
        return 2e9

    @property
    def fit_time_flops(self) -> float:
        """The budget for an inverse built before any query. At most `per_call_flops`."""
        return min(self.per_call_flops, max(1e9, 2 * self.fit_cost))

    @property
    def per_call_flops(self) -> float:
        """The budget for an inverse, or other setup, in any query: at least 0.2 seconds."""
        return max(1e10, 2 * self.fit_cost)

    @property
    def max_flops(self) -> float:
        """The budget for meeting the tolerance, at least a minute. Beyond it, a query warns."""
        return max(3e12, 20 * self.fit_cost)

    # Inverses.

    def get_initial_inverse_flops(self, is_quadratic: bool) -> float:
        """Return the budget for the inverse that ``fit`` builds.

        It is larger for a quadratic objective, where every query needs the exact factorization.
        """
        return self.per_call_flops if is_quadratic else self.fit_time_flops

    def discount_ekfac_cost(self, ekfac_cost: float) -> float:
        """Return the discounted cost of EK-FAC for the selection of the initial inverse.

        It replaces a Nyström sketch, which also has a cost, and halves the iterations of each
        refit.
        """
        return ekfac_cost / 4

    def get_inverse_flops_for_solves(self, n_solves: int, solve_cost: float) -> float:
        """Return the budget for an inverse that saves about half the cost of `n_solves` solves."""
        return n_solves * solve_cost / 2

    @property
    def quadratic_factorization_flops(self) -> float:
        """The budget for factorizing a quadratic objective, which makes Newton steps exact."""
        return 10 * self.max_flops

    @property
    def warm_up_inverse_flops(self) -> float:
        """The budget for a preconditioner that is used only before the optimum is reached."""
        return self.fit_cost

    @property
    def slow_convergence_inverse_flops(self) -> float:
        """The budget for a better preconditioner, once solves are known to converge slowly."""
        return 5 * self.per_call_flops

    @property
    def single_refit_inverse_flops(self) -> float:
        """The budget for the inverse of one refit that the full Hessian preconditions poorly."""
        return 10 * self.per_call_flops

    @property
    def cleaning_round_inverse_flops(self) -> float:
        """The budget for the preconditioner that each round of label cleaning rebuilds."""
        return max(1e9, self.fit_cost)

    # Refits.

    def get_refit_flops_before_upgrade(self, upgrade_cost: float) -> float:
        """Return the refit cost above which a more accurate inverse is built instead.

        It exceeds `upgrade_cost`, because that inverse would save only some of the refits.
        """
        return min(2 * upgrade_cost, self.max_flops)

    @property
    def full_refit_flops(self) -> float:
        """The budget for refitting every row, whatever the estimated error."""
        return self.negligible_flops / 4

    @property
    def refit_flops_to_target(self) -> float:
        """The budget for refits that reduce the error from the tolerance to the target."""
        return 3 * self.per_call_flops

    @property
    def conservative_top_k_refit_flops(self) -> float:
        """The budget per ranking for refitting contenders under conservative error bounds."""
        return 2 * self.per_call_flops

    def get_top_k_refit_flops(self, n_rankings: int, refit_cost: float) -> float:
        """Return the budget for refining top-k rankings: at least ten seconds.

        Beyond it, the query refines only the listed rows, skips the other contenders, and
        warns.
        """
        return max(5e11, self.fit_cost, 150 * n_rankings * refit_cost)

    def should_refit_at_high_precision(self, refit_cost: float) -> bool:
        """Return True if refits are so cheap that a loose tolerance saves a negligible amount."""
        return 100 * refit_cost <= self.negligible_flops

    def count_negligible_cost_refits(self, refit_cost: float) -> float:
        """Count the refits in a quarter of `negligible_flops`, leaving the rest for later ones."""
        return self.negligible_flops / (4 * refit_cost)

    def get_chebyshev_correction_flops(self, refit_cost: float) -> float:
        """Return the total budget for the third-order corrections of all Newton steps."""
        return 30 * refit_cost

    # Refits of a whole pipeline, at `refit_cost` each.

    @property
    def pipeline_flops_beyond_target(self) -> float:
        """The budget for pipeline refits beyond the target, or of all rows: about a second."""
        return 5e10

    def get_pipeline_flops_to_target(self, refit_cost: float) -> float:
        """Return the budget for reaching the target, or for all rows if there is no rule."""
        return max(60 * refit_cost, 5 * self.pipeline_flops_beyond_target)

    def get_max_pipeline_refit_flops(self, refit_cost: float, is_cost_known: bool) -> float:
        """Return the budget for meeting the tolerance by pipeline refits.

        Unless `is_cost_known`, an unrecognised transformer may be far slower than `refit_cost`
        implies, so the number of refits is capped too.
        """
        flop_budget = max(100 * refit_cost, self.max_flops)
        return flop_budget if is_cost_known else min(flop_budget, 1000 * refit_cost)

    @property
    def transformer_effect_flops(self) -> float:
        """The budget for the backward passes that compute first-order transformer effects."""
        return 5 * self.per_call_flops

    # The mean test loss.

    @property
    def pairwise_influence_flops(self) -> float:
        """The budget for evaluating all test and training pairs instead of a Taylor expansion."""
        return 3 * self.negligible_flops

    @property
    def random_probe_flops(self) -> float:
        """The budget for the random probes that estimate that expansion's second-order term."""
        return self.max_flops / 2
