"""The rule for ``PCA``, from first-order perturbation theory of eigenvectors."""

from functools import cached_property, reduce
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.feature_selection import VarianceThreshold, f_classif, f_regression
from sklearn.preprocessing import MaxAbsScaler, Normalizer, PolynomialFeatures, StandardScaler

from ..._sklearn.inputs import take_rows
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import ANY_VALUE, BOOLEAN
from ..._sklearn.pipeline.proxies import CachedTransformer, TransformerProxy, TransformRecord
from ..._sklearn.pipeline.scalers import is_affine_scaler
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from ..adjoint import Adjoint, ElementwiseTerm, LowRankTerm
from ..dataset_edit import DatasetEdit
from .base import (
    DataChange,
    TransformerRule,
    assign_unique_ids,
    classify_groups,
    pad_with_zero_rows,
    to_float64,
)
from .input_kinds import DENSE_NUMERIC_KINDS
from .pca_count import UNCERTAIN_COUNT, compute_loo_component_counts, has_learned_count
from .pca_downdate import DowndatedPCA
from .pca_eigenbasis import EigenbasisRefitter
from .scalers import InputScaling, compute_input_scaling

# A heuristic limit on min(n, d), because the full eigendecomposition is cubic in it.
_MAX_SPECTRUM_SIZE = 4000
# Heuristic: if a randomized solver's components are farther than this from the leading eigenspace,
# eigenvector perturbation theory describes them only approximately.
_MAX_EIGENVECTOR_RESIDUAL = 1e-3
# The same, times n, if the random start has an entry per row, so that each refit draws anew.
_MAX_REDRAWN_RESIDUAL = 1e-2
# Eigenvalues cross only if a secular sum reaches 1. The margin covers upstream refits.
_MAX_SECULAR_SUM = 0.5
# Negating an input column of these transformers only negates output columns.
_SIGN_EQUIVARIANT_TYPES = (
    StandardScaler,
    MaxAbsScaler,
    Normalizer,
    PolynomialFeatures,
    VarianceThreshold,
)
# Eigenvalues that differ by less than this fraction of the largest are treated as equal.
_MIN_RELATIVE_EIGENGAP = 1e-12


class _Eigendecomposition(NamedTuple):
    # All r eigenvalues of the covariance in descending order, and their eigenvectors, (d, r).
    eigenvalues: Array
    eigenvectors: Array
    # The centered training rows in the eigenbasis, (n, r), in float32.
    scores: Array


class PCARule(TransformerRule):
    """Derivatives of a PCA with k components, in the eigenbasis of the covariance.

    Let Q, (N, r), hold the centered rows in that basis, q_i be its row i, and p_i the first k
    entries of q_i. Dropping row i changes the mean by ``−q_i / (n − 1)`` and the covariance by
    about ``−q_i q_iᵀ / (n − 1)``. That rotates eigenvector k towards each other eigenvector l by
    ``−q_il p_ik C_lk / (n − 1)``, with the inverse eigengaps ``C_lk = 1 / (λ_k − λ_l)``. So the
    first-order effect is

        [p_i · Σ_j G_j − n / (n − 1) Σ_lk q_il p_ik C_lk (Qᵀ G)_lk] / (n − 1),

    where the factor ``n / (n − 1)`` comes from recentering the remaining rows.
    """

    supported_options = {
        PCA: {
            "n_components": (None, "mle", Real),
            "copy": BOOLEAN,
            "whiten": BOOLEAN,
            "svd_solver": ("auto", "full", "covariance_eigh", "arpack", "randomized"),
            "tol": (0,),
            "iterated_power": ("auto", Integral),
            "n_oversamples": (Integral,),
            "power_iteration_normalizer": ("auto", "QR", "LU", "none"),
            "random_state": ANY_VALUE,
        }
    }
    supported_input_kinds = DENSE_NUMERIC_KINDS
    has_derivative = True

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        return (
            super().supports_transformer(node)
            and min(np.shape(node.training_inputs)) <= _MAX_SPECTRUM_SIZE
            and node.transformer.n_components_ > 0
        )

    @cached_property
    def is_approximate(self) -> bool:
        """True if the components may change in a way that the eigenvectors do not describe.

        The causes are a count that depends on unknown inputs, a sign flip that matters downstream,
        equal eigenvalues, and the error of a randomized solver.
        """
        has_unknown_count = (
            has_learned_count(self.transformer)
            and self.input_change > DataChange.NONE
            and self._input_scaling is None
        )
        return (
            has_unknown_count
            or not self._is_sign_invariant
            or self._has_arbitrary_components
            or self._has_solver_error
        )

    @property
    def refit_cost(self) -> float | None:
        refitter = self._eigenbasis_refitter
        return None if refitter is None else refitter.estimate_cost()

    @cached_property
    def relative_state_change(self) -> Array:
        """The rotation angle of the components from dropping each row, plus 1 / (n − 1), (n,).

        The angle is ``√(Σ_lk (q_il p_ik C_lk)²) / (n − 1)``.
        """
        squared_scores = self._eigendecomposition.scores**2
        inverse_eigengaps = self._compute_inverse_eigengaps(
            self.feeds_linear_model and not self.node.downstream_nodes
        ).astype(np.float32)
        squared_rotations = (
            (squared_scores @ inverse_eigengaps**2)
            * squared_scores[:, : inverse_eigengaps.shape[1]]
        ).sum(axis=1)
        return (1 + np.sqrt(squared_rotations.astype(np.float64))) / (self.n_samples - 1)

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Ids of the rows that change the number of components, or may replace one, (n,)."""
        n, k = self.n_samples, self.transformer.n_components_
        if self.transformer.n_components is None and n <= self.transformer.n_features_in_:
            # The count follows the number of rows.
            return assign_unique_ids(np.ones(n, bool))
        counts = np.full(n, k)
        if has_learned_count(self.transformer):
            X = to_float64(self.node.training_inputs)
            scale_ratios = None if self._input_scaling is None else self._input_scaling.scale_ratio
            counts = compute_loo_component_counts(
                self.transformer, X - X.mean(axis=0), *self._scatter_eigenpairs, scale_ratios
            )
        return self._assign_discontinuity_ids(
            counts * (counts != k), (counts == UNCERTAIN_COUNT) | self._find_crossing_rows()
        )

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        """Compute the effect in the class docstring, (B, n).

        With ``whiten=True``, G is first divided by the components' standard deviations, and
        ``½ Σ_jk G_jk Q_jk / (n − 1)`` is subtracted.
        """
        Q = self._compute_train_and_test_scores(test_record)
        inverse_eigengaps = self._compute_inverse_eigengaps(
            adjoint.gram_diagonal_gradient is not None and not self.node.downstream_nodes
        ).astype(np.float32)
        adjoint = self._backpropagate_whitening(adjoint)
        P = Q[: self.n_samples, : inverse_eigengaps.shape[1]]
        effect = adjoint.compute_weighted_column_sums(np.ones(adjoint.shape[1:])) @ P.T
        if self.transformer.whiten:
            # The denominator of the covariance also decreases by 1.
            effect -= (
                adjoint.compute_weighted_column_sums(Q[:, : P.shape[1]]).sum(axis=1, keepdims=True)
                / 2
            )
        for term in adjoint.terms:
            effect -= self._compute_eigenvector_term(term, Q, inverse_eigengaps) * (
                self.n_samples / (self.n_samples - 1)
            )
        return effect / (self.n_samples - 1)

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        """Compute the input adjoint, including the paths through the mean and the covariance.

        Let U, (d, r), be the eigenvectors, V their first k columns, and
        ``W = C ∘ (Qᵀ G) / (n − 1)``, (B, r, k). The adjoint of a test row j is ``G_j Vᵀ``. That of
        a training row is

            (G_j − Σ_i G_i / n + q_j W) Vᵀ + p_j Wᵀ Uᵀ.
        """
        eigenvalues, eigenvectors, _ = self._eigendecomposition
        Q = self._compute_train_and_test_scores(test_record).astype(np.float64)
        inverse_eigengaps = self._compute_inverse_eigengaps(
            adjoint.gram_diagonal_gradient is not None and not self.node.downstream_nodes
        )
        adjoint = self._backpropagate_whitening(adjoint)
        _, N, k = adjoint.shape
        V = eigenvectors[:, :k]
        G = adjoint.to_dense()
        W = inverse_eigengaps * (Q.T @ G) / (self.n_samples - 1)
        training_scores = pad_with_zero_rows(Q[: self.n_samples], N)
        rotation_core = W.swapaxes(1, 2) @ eigenvectors.T
        if len(eigenvalues) < len(eigenvectors):
            # Test rows have components outside the training rows' span, where λ_l = 0.
            residuals = (
                to_float64(test_record.inputs)
                - self.transformer.mean_
                - Q[self.n_samples :] @ eigenvectors.T
            )
            scaled_test_adjoint = safe_divide(
                G[:, self.n_samples :], eigenvalues[:k] * (self.n_samples - 1)
            )
            rotation_core += scaled_test_adjoint.swapaxes(1, 2) @ residuals
        column_sums = adjoint.compute_weighted_column_sums(np.ones((N, k)))
        return adjoint.right_multiply(V.T).with_added_terms(
            LowRankTerm(
                pad_with_zero_rows(np.ones((self.n_samples, 1)), N),
                -column_sums[:, None] / self.n_samples,
                V.T,
            ),
            LowRankTerm(training_scores, W, V.T),
            LowRankTerm(training_scores[:, :k], rotation_core, None),
        )

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        """Return DISCRETE if the count may change, or a row may add a component or replace one.

        By the secular equation, the other eigenvalues stay below ``λ_k`` if the row's scores have
        ``Σ_{l>k} q_l² / (λ_k − λ_l) < 1`` in units of the scatter matrix.
        """
        pca, k = self.transformer, self.transformer.n_components_
        follows_row_count = pca.n_components is None and k < pca.n_features_in_
        if has_learned_count(pca) or follows_row_count or self._has_arbitrary_components:
            return classify_groups(group_matrix, True)
        eigenvalues, eigenvectors = self._scatter_eigenpairs
        X = to_float64(added_record.inputs) - pca.mean_
        squared_scores = (X @ eigenvectors) ** 2
        # With wide data, a new row also has a component outside the training rows' span.
        outside_squares = (X**2).sum(axis=1) - squared_scores.sum(axis=1)
        secular_sums = squared_scores[:, k:] @ safe_divide(
            1.0, eigenvalues[k - 1] - eigenvalues[k:]
        )
        secular_sums += safe_divide(outside_squares, eigenvalues[k - 1])
        return classify_groups(group_matrix, secular_sums > _MAX_SECULAR_SUM)

    def build_refit_proxy(
        self, edit: DatasetEdit, y: Data, test_record: TransformRecord | None
    ) -> TransformerProxy | None:
        """Return a shortcut that reuses the full data's decomposition, or None if there is none.

        Both shortcuts require an edit that adds no rows, a fixed number of components and array
        output. `EigenbasisRefitter` drops one row of constant inputs. `DowndatedPCA` requires more
        rows than columns, an exact solver, and only affine scalers among the changing upstream
        nodes.
        """
        node = self.node
        if test_record is None or edit.added_trace is not None or not self._allows_shortcuts:
            return None
        if len(edit.dropped_indices) <= 1 and self._eigenbasis_refitter is not None:
            outputs = self._eigenbasis_refitter.compute_outputs(
                edit.dropped_indices, to_float64(test_record.inputs)
            )
            if outputs is not None:
                return CachedTransformer(self.transformer, *outputs)
        n_kept = self.n_samples - len(edit.dropped_indices)
        if n_kept <= self.transformer.n_features_in_ or self._is_randomized(n_kept):
            return None
        changing_nodes = [
            upstream_node
            for upstream_node in node.upstream_nodes
            if not upstream_node.has_constant_output
        ]
        if not all(is_affine_scaler(upstream_node.transformer) for upstream_node in changing_nodes):
            return None
        mean, scatter_matrix = self._mean_and_scatter_matrix
        centered_dropped_rows = (
            to_float64(take_rows(node.training_inputs, edit.dropped_indices)) - mean
        )
        return DowndatedPCA(
            self.transformer, scatter_matrix, centered_dropped_rows, bool(changing_nodes)
        )

    @property
    def _allows_shortcuts(self) -> bool:
        return (
            isinstance(self.node.training_outputs, np.ndarray)
            and not has_learned_count(self.transformer)
            and not self._has_arbitrary_components
        )

    @cached_property
    def _eigenbasis_refitter(self) -> EigenbasisRefitter | None:
        n, pca = self.n_samples, self.transformer
        is_randomized = self._is_randomized(n)
        if (
            not self._allows_shortcuts
            or not self._is_sign_invariant
            or not self.node.has_constant_input
            or pca.n_components is None
            or is_randomized != self._is_randomized(n - 1)
            or (is_randomized and n <= pca.n_features_in_)
        ):
            return None
        refitter = EigenbasisRefitter(
            self.node.unfitted_transformer,
            to_float64(self.node.training_inputs),
            *self._scatter_eigenpairs,
            is_randomized,
        )
        return refitter if refitter.is_accurate(pca) else None

    @cached_property
    def _input_scaling(self) -> InputScaling | None:
        return compute_input_scaling(self.node)

    @property
    def _is_sign_invariant(self) -> bool:
        """Whether the predictions are the same if scikit-learn flips the sign of a component."""
        return all(_is_sign_equivariant(node.transformer) for node in self.node.downstream_nodes)

    @cached_property
    def _has_arbitrary_components(self) -> bool:
        """Whether rounding decides a component, because its eigenvalue equals the next one.

        Components without variance are exempt if they reach a linear model unscaled.
        """
        k = self.transformer.n_components_
        eigenvalues = np.append(self._scatter_eigenpairs[0], 0)
        min_gap = _MIN_RELATIVE_EIGENGAP * eigenvalues[0]
        is_tied = -np.diff(eigenvalues)[:k] <= min_gap
        if self.feeds_linear_model and not (self.transformer.whiten or self.node.downstream_nodes):
            is_tied &= eigenvalues[:k] > min_gap
        return bool(is_tied.any())

    @property
    def _has_solver_error(self) -> bool:
        """Whether a randomized solver's error may be comparable to the effect of one row."""
        n, pca = self.n_samples, self.transformer
        if not self._is_randomized(n - 1):
            return self._is_randomized(n)
        if not self._is_randomized(n):
            return True
        eigenvectors = self._scatter_eigenpairs[1][:, : pca.n_components_]
        residuals = pca.components_ - pca.components_ @ eigenvectors @ eigenvectors.T
        max_residual = _MAX_EIGENVECTOR_RESIDUAL
        if n <= pca.n_features_in_:
            max_residual = min(max_residual, _MAX_REDRAWN_RESIDUAL / n)
        return bool(np.linalg.norm(residuals, axis=1).max() > max_residual)

    def _is_randomized(self, n_rows: int) -> bool:
        """Return True if the policy of ``svd_solver`` selects "randomized" for `n_rows` rows."""
        pca, d = self.transformer, self.transformer.n_features_in_
        if pca.svd_solver != "auto":
            return bool(pca.svd_solver == "randomized")
        return (
            isinstance(pca.n_components, Integral)
            and not (d <= 1000 and n_rows >= 10 * d)
            and max(n_rows, d) > 500
            and pca.n_components < 0.8 * min(n_rows, d)
        )

    def _find_crossing_rows(self) -> Array:
        """Return a mask of the rows that may lower a kept eigenvalue below the next one, (n,).

        The rotation angle misses this if the row is orthogonal to the next eigenvector. By the
        secular equation, the kept block stays above ``λ_{k+1}`` if
        ``Σ_{j≤k} p_ij² / (λ_j − λ_{k+1}) · n / (n − 1)² < 1``.
        """
        eigenvalues, _, scores = self._eigendecomposition
        n, k = self.n_samples, self.transformer.n_components_
        if k == len(eigenvalues) or eigenvalues[k] <= _MIN_RELATIVE_EIGENGAP * eigenvalues[0]:
            return np.zeros(n, bool)
        inverse_gaps = safe_divide(1.0, eigenvalues[:k] - eigenvalues[k])
        return scores[:, :k] ** 2 @ inverse_gaps * n / (n - 1) ** 2 > _MAX_SECULAR_SUM

    @cached_property
    def _mean_and_scatter_matrix(self) -> tuple[Array, Array]:
        """The column means, (d,), and ``XᵀX`` of the centered training inputs, (d, d)."""
        X = to_float64(self.node.training_inputs)
        mean = X.mean(axis=0)
        X = X - mean
        return mean, X.T @ X

    @cached_property
    def _scatter_eigenpairs(self) -> tuple[Array, Array]:
        """The scatter matrix's r descending eigenvalues, and their eigenvectors, (d, r).

        They come from the scatter matrix if n > d, and otherwise from an SVD of the centered rows.
        """
        if self.n_samples > self.transformer.n_features_in_:
            eigenvalues, eigenvectors = np.linalg.eigh(self._mean_and_scatter_matrix[1])
            return np.maximum(eigenvalues[::-1], 0), eigenvectors[:, ::-1].copy()
        X = to_float64(self.node.training_inputs)
        _, singular_values, right_vectors = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
        return singular_values**2, right_vectors.T

    @cached_property
    def _eigendecomposition(self) -> _Eigendecomposition:
        """The eigendecomposition of the covariance, aligned with the fitted ``components_``."""
        X = to_float64(self.node.training_inputs) - self.transformer.mean_
        eigenvalues, eigenvectors = (array.copy() for array in self._scatter_eigenpairs)
        components = self.transformer.components_.astype(np.float64)
        k = len(components)
        # Align by orthogonal Procrustes: `components_` may differ from the eigenvectors in sign,
        # and with a randomized solver by a rotation.
        left, _, right = np.linalg.svd(eigenvectors[:, :k].T @ components.T)
        eigenvectors[:, :k] = eigenvectors[:, :k] @ left @ right
        scores = X.astype(np.float32) @ eigenvectors.astype(np.float32)
        return _Eigendecomposition(eigenvalues / (self.n_samples - 1), eigenvectors, scores)

    def _compute_train_and_test_scores(self, test_record: TransformRecord) -> Array:
        test_scores = (
            to_float64(test_record.inputs) - self.transformer.mean_
        ) @ self._eigendecomposition.eigenvectors
        return np.vstack([self._eigendecomposition.scores, test_scores], dtype=np.float32)

    def _compute_inverse_eigengaps(self, is_rotation_invariant: bool) -> Array:
        """Compute ``C_lk = 1 / (λ_k − λ_l)``, (r, k), which is 0 for equal eigenvalues.

        With ``whiten=True``, the diagonal is ``−1 / (2 λ_l)``. If `is_rotation_invariant`,
        rotations among the k components do not affect the model, so all of the first k rows are
        ``−1 / (2 λ_l)`` with whitening and 0 without.
        """
        eigenvalues = self._eigendecomposition.eigenvalues
        k = self.transformer.n_components_
        eigengaps = eigenvalues[:k] - eigenvalues[:, None]
        inverse_eigengaps = np.sign(eigengaps) * safe_divide(
            np.abs(eigengaps) > _MIN_RELATIVE_EIGENGAP * eigenvalues[0], np.abs(eigengaps)
        )
        # Whitening divides a component by √λ, and d log(1 / √λ) / dλ = −1 / (2 λ).
        whitening_coefficients = np.broadcast_to(
            -safe_divide(self.transformer.whiten / 2, eigenvalues[:k, None]), (k, k)
        )
        inverse_eigengaps[:k] = (
            whitening_coefficients
            if is_rotation_invariant
            else np.where(np.eye(k), whitening_coefficients, inverse_eigengaps[:k])
        )
        return inverse_eigengaps

    def _backpropagate_whitening(self, adjoint: Adjoint) -> Adjoint:
        if not self.transformer.whiten:
            return adjoint
        component_stds = np.sqrt(self.transformer.explained_variance_.astype(np.float64))
        return adjoint.right_multiply(
            sparse.diags_array(safe_divide(1.0, component_stds), format="csr")
        )

    def _compute_eigenvector_term(
        self, adjoint_term: LowRankTerm | ElementwiseTerm, Q: Array, inverse_eigengaps: Array
    ) -> Array:
        """Compute ``Σ_lk q_il p_ik C_lk (Qᵀ G)_lk`` for one term of G, (B, n).

        The cost is dominated by products of the (n, r) scores with an (r, k) matrix. A dense term
        needs B of them. A term with one factor that the B functionals share needs one per rank of
        that factor, which is used if the rank is below B.
        """
        training_scores = Q[: self.n_samples]
        P = training_scores[:, : inverse_eigengaps.shape[1]]
        if isinstance(adjoint_term, LowRankTerm) and (adjoint_term.left is None) != (
            adjoint_term.right is None
        ):
            core = adjoint_term.core.astype(np.float32)
            if adjoint_term.left is not None and adjoint_term.left.shape[1] < len(core):
                left_scores = adjoint_term.left.T.astype(np.float32) @ Q
                shared_factors = left_scores[:, :, None] * inverse_eigengaps
                products = (
                    core[:, r] @ ((training_scores @ W) * P).T for r, W in enumerate(shared_factors)
                )
                return reduce(np.add, products)
            if adjoint_term.right is not None and len(adjoint_term.right) < len(core):
                shared_factors = (
                    adjoint_term.right.astype(np.float32)[:, :, None] * inverse_eigengaps.T
                )
                products = (
                    (core[..., r] @ Q) @ ((P @ W) * training_scores).T
                    for r, W in enumerate(shared_factors)
                )
                return reduce(np.add, products)
        score_deltas = (
            training_scores @ (inverse_eigengaps * (Q.T @ G.astype(np.float32)))
            for G in adjoint_term.to_dense()
        )
        return np.array([(score_delta * P).sum(axis=1) for score_delta in score_deltas])


def _is_sign_equivariant(transformer: Estimator) -> bool:
    return type(transformer) in _SIGN_EQUIVARIANT_TYPES or (
        getattr(transformer, "score_func", None) in (f_classif, f_regression)
    )
