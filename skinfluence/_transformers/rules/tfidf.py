"""The rule for bag-of-words transformers: their vocabulary and inverse document frequencies."""

from collections.abc import Callable
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.preprocessing import normalize

from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import ANY_VALUE, BOOLEAN
from ..._sklearn.pipeline.proxies import (
    CachedTransformer,
    RefitProxy,
    TransformerProxy,
    TransformRecord,
)
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from ..adjoint import Adjoint
from ..dataset_edit import DatasetEdit
from .base import (
    DataChange,
    TransformerRule,
    classify_groups,
    is_directly_connected,
    stack_train_and_test_rows,
    to_float64,
)
from .input_kinds import NUMERIC_KINDS, InputKind
from .vocabulary import (
    TermCounts,
    can_removal_add_terms,
    compute_min_document_count,
    has_learned_vocabulary,
)

_COUNT_OPTIONS: dict[str, tuple[Any, ...]] = {
    "input": ("content",),
    # The rule passes these to scikit-learn's own analyzer, which treats each document separately.
    "encoding": (str,),
    "decode_error": (str,),
    "strip_accents": (None, str, Callable),
    "lowercase": BOOLEAN,
    "preprocessor": (None, Callable),
    "tokenizer": (None, Callable),
    "analyzer": ("word", "char", "char_wb", Callable),
    "stop_words": (None, "english", list),
    "token_pattern": (None, str),
    "ngram_range": (tuple,),
    "max_df": (Real,),
    "min_df": (Real,),
    "max_features": (None, Integral),
    "vocabulary": ANY_VALUE,
    "binary": BOOLEAN,
    "dtype": (np.int64, np.float32, np.float64),
}
_WEIGHTING_OPTIONS: dict[str, tuple[Any, ...]] = {
    "norm": (None, "l1", "l2"),
    "use_idf": BOOLEAN,
    "smooth_idf": BOOLEAN,
    "sublinear_tf": BOOLEAN,
}
# Heuristic FLOPs of the refit shortcut: a fixed overhead, per stored output, and per term.
_SHORTCUT_COST = 5e7
_SHORTCUT_COST_PER_ENTRY = 1500
_SHORTCUT_COST_PER_TERM = 1500


def _compute_idf(transformer: Estimator, document_frequencies: Array, n_documents: int) -> Array:
    if not getattr(transformer, "use_idf", False):
        return np.ones(np.shape(document_frequencies))
    smooth = transformer.smooth_idf
    return np.log((n_documents + smooth) / np.maximum(document_frequencies + smooth, 1)) + 1


class TfidfRule(TransformerRule):
    """Dropping a document multiplies the idf of word c by a ratio r_c.

    The ratio is 0 if the word leaves the vocabulary. Apart from the row normalization, the Gram
    matrix ``Z Zᵀ`` is linear in r², so the first-order effect is expanded in r²:

        Σ_c ½ (r_c² − 1) [Σ_j G_jc Z_jc − Σ_j (G_j · z_j) F_jc].

    F is each word's fraction of the row norm: ``Z²`` for ``norm="l2"``, ``|Z|`` for ``norm="l1"``
    and 0 for ``norm=None``. For a rare word r_c is far from 1, so the dropped row's own
    contribution must be excluded from the sums over j.
    """

    supported_options = {
        CountVectorizer: _COUNT_OPTIONS,
        TfidfVectorizer: _COUNT_OPTIONS | _WEIGHTING_OPTIONS,
        TfidfTransformer: _WEIGHTING_OPTIONS,
    }
    # The vectorizers accept only text, and ``TfidfTransformer`` only numbers.
    supported_input_kinds = NUMERIC_KINDS | {InputKind.TEXT}
    has_derivative = True
    # No limit: however large the change is, it is confined to the dropped document's words.
    max_relative_change = np.inf

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        is_unchanged = not input_change and _is_selector_after_counts(node)
        return DataChange.NONE if is_unchanged else DataChange.ARBITRARY

    @property
    def is_approximate(self) -> bool:
        """True if the inputs change, or if a word that leaves is not like a column of zeros."""
        if self._count_node is not None:
            return not self.ignores_zero_columns
        if self.input_change:
            return True
        if can_removal_add_terms(self.transformer) and not self._term_counts.is_exact:
            return True
        return has_learned_vocabulary(self.transformer) and not (
            self.ignores_zero_columns or self._is_handled_downstream
        )

    @property
    def refit_cost(self) -> float | None:
        if not self._has_refit_shortcut:
            return None
        n_terms = self._term_counts.n_terms if can_removal_add_terms(self.transformer) else 0
        return (
            _SHORTCUT_COST
            + _SHORTCUT_COST_PER_ENTRY * self._Z.nnz
            + _SHORTCUT_COST_PER_TERM * max(n_terms, self._Z.shape[1])
        )

    @cached_property
    def relative_state_change(self) -> Array:
        """``½ √(Σ_c u_ic² (r_c² − 1)²) + 1 / n``, (n,), where u_i is row i with unit L2 norm."""
        if self._is_handled_downstream:
            return np.zeros(self.n_samples)
        absent_ratios, present_ratios = self._loo_idf_ratios
        # A word that occurs in no other training document affects only test rows.
        squared_deltas = sparse.diags_array(
            (present_ratios**2 - 1) ** 2 * (self._document_frequencies > 1)
        )
        squared_weights = normalize(self._Z) ** 2
        return np.sqrt((squared_weights @ squared_deltas).sum(axis=1)) / 2 + 1 / self.n_samples

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Ids of the vocabulary change from dropping each document, (n,).

        A word of the dropped document that falls below ``min_df`` is no discontinuity, because the
        first-order effect covers it with ``r_c = 0``.
        """
        if not can_removal_add_terms(self.transformer):
            return np.zeros(self.n_samples, np.intp)
        return self._assign_discontinuity_ids(self._term_counts.compute_change_hashes())

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        """Compute the effect in the class docstring, (B, n).

        Each r_c takes one of two values, depending on whether the dropped document contains word c.
        So all n effects are one common term plus one sparse product.
        """
        Z = stack_train_and_test_rows(self._Z, test_record.outputs)
        norm = getattr(self.transformer, "norm", None)
        # F in the class docstring.
        norm_fractions = {None: 0 * Z, "l1": abs(Z), "l2": Z * Z}[norm]
        row_products = adjoint.compute_weighted_row_sums(Z)
        word_gradients = (
            adjoint.compute_weighted_column_sums(Z) - row_products @ norm_fractions
        ) / 2
        absent_deltas, present_deltas = (ratio**2 - 1 for ratio in self._loo_idf_ratios)
        effect = (word_gradients @ absent_deltas)[:, None] + (
            self._occurrences @ (word_gradients * (present_deltas - absent_deltas)).T
        ).T

        present_delta_matrix = sparse.diags_array(present_deltas)
        self_contribution = (
            adjoint.compute_weighted_row_sums(Z @ present_delta_matrix)[:, : self.n_samples] / 2
        )
        effect -= (
            self_contribution
            - row_products[:, : self.n_samples]
            * (norm_fractions @ present_deltas)[: self.n_samples]
            / 2
        )
        if adjoint.gram_diagonal_gradient is not None:
            # With an L2 penalty, also exclude the dropped row's part of the other rows' adjoints.
            effect -= self_contribution - adjoint.gram_diagonal_gradient * (
                self._Z**2 @ present_deltas
            )
        return effect

    def classify_change_on_removal(self, group_matrix: Matrix) -> IndexArray:
        if self._is_handled_downstream and not can_removal_add_terms(self.transformer):
            return np.zeros(group_matrix.shape[0], np.intp)
        return super().classify_change_on_removal(group_matrix)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        """Return DISCRETE for each group that may change the vocabulary, else CONTINUOUS."""
        if not has_learned_vocabulary(self.transformer) or can_removal_add_terms(self.transformer):
            return classify_groups(group_matrix, has_learned_vocabulary(self.transformer))
        analyze, vocabulary = self.transformer.build_analyzer(), self.transformer.vocabulary_
        has_new_term = [
            not vocabulary.keys() >= set(analyze(document)) for document in added_record.inputs
        ]
        return classify_groups(group_matrix, np.array(has_new_term, bool))

    def build_refit_proxy(
        self, edit: DatasetEdit, y: Data, test_record: TransformRecord | None
    ) -> TransformerProxy | None:
        """Compute the refitted outputs from stored counts, without tokenizing the training set.

        Return None unless the edit adds no rows, the vocabulary is learned from constant inputs,
        the output is sparse and `test_record` is given.
        """
        if (
            self._count_node is not None
            and not self.ignores_zero_columns
            and test_record is not None
        ):
            return _OccurringTermsProxy(self.node.unfitted_transformer, y, {})
        if test_record is None or edit.added_trace is not None or not self._has_refit_shortcut:
            return None
        if can_removal_add_terms(self.transformer):
            terms, is_kept = self._arrange_terms(
                self._term_counts.baseline_mask,
                self._term_counts.select_terms(edit.dropped_indices),
            )
            frequencies = self._term_counts.stack_with_test_counts(test_record.inputs)[
                :, terms
            ].tocsr()
            if getattr(self.transformer, "sublinear_tf", False):
                frequencies.data = np.log(frequencies.data) + 1
            document_frequencies = _count_stored_entries(frequencies[edit.kept_indices])
            column_weights = 1.0 * is_kept
        else:
            frequencies = stack_train_and_test_rows(self._Z, test_record.outputs)
            document_frequencies = self._document_frequencies - _count_stored_entries(
                self._Z[edit.dropped_indices]
            )
            is_kept = document_frequencies >= self.transformer.min_df
            # The rows are normalized again below, so their earlier normalization cancels.
            column_weights = is_kept / _compute_idf(
                self.transformer, self._document_frequencies, self.n_samples
            )
        column_weights *= _compute_idf(
            self.transformer, document_frequencies, self.n_samples - len(edit.dropped_indices)
        )
        outputs = self._weight_and_normalize(frequencies, column_weights)
        if not self._keeps_column_positions:
            outputs = outputs[:, np.flatnonzero(is_kept)]
        return CachedTransformer(
            self.transformer, outputs[edit.kept_indices], outputs[self.n_samples :]
        )

    @cached_property
    def _Z(self) -> Matrix:
        return sparse.csr_array(to_float64(self.node.training_outputs))

    @cached_property
    def _occurrences(self) -> Matrix:
        """Ones where a word counts for the document frequency: even at an explicit zero, (n, d)."""
        is_vectorizer = isinstance(self.transformer, CountVectorizer)
        counts = (
            self._Z if is_vectorizer else sparse.csr_array(to_float64(self.node.training_inputs))
        )
        return sparse.csr_array((np.ones(counts.nnz), counts.indices, counts.indptr), counts.shape)

    @cached_property
    def _document_frequencies(self) -> Array:
        return _count_stored_entries(self._occurrences)

    @cached_property
    def _term_counts(self) -> TermCounts:
        return TermCounts(self.transformer, self.node.training_inputs)

    @property
    def _has_refit_shortcut(self) -> bool:
        return (
            has_learned_vocabulary(self.transformer)
            and self.node.has_constant_input
            and sparse.issparse(self.node.training_outputs)
        )

    @cached_property
    def _count_node(self) -> TransformerNode | None:
        """The ``CountVectorizer`` whose vocabulary change this ``TfidfTransformer`` covers."""
        upstream_nodes = self.node.upstream_nodes
        if upstream_nodes and _find_tfidf_after_counts(upstream_nodes[-1]) is self.node:
            return upstream_nodes[-1]
        return None

    @cached_property
    def _is_handled_downstream(self) -> bool:
        """Whether this is a ``CountVectorizer`` that needs no first-order effect of its own.

        Either the rule of the next ``TfidfTransformer`` covers the vocabulary change, or a removed
        word only leaves a column of zeros, which a linear model or a selector ignores.
        """
        if _find_tfidf_after_counts(self.node) or _is_selector_after_counts(self.node):
            return True
        return (
            type(self.transformer) is CountVectorizer
            and self.ignores_zero_columns
            and self.transformer.min_df == 1
            and not can_removal_add_terms(self.transformer)
        )

    @cached_property
    def _keeps_column_positions(self) -> bool:
        """Whether the refit shortcut may permute the columns and leave columns of zeros.

        That lets the solver start from the original parameters.
        """
        return self.ignores_zero_columns or (
            len(self.node.downstream_nodes) == 1 and bool(_find_tfidf_after_counts(self.node))
        )

    @cached_property
    def _loo_idf_ratios(self) -> tuple[Array, Array]:
        """Each word's ratio r if it is absent from the dropped document, and if it is present."""
        document_frequencies = self._document_frequencies
        idf = _compute_idf(self.transformer, document_frequencies, self.n_samples)
        absent_ratios = (
            _compute_idf(self.transformer, document_frequencies, self.n_samples - 1) / idf
        )
        present_ratios = (
            _compute_idf(self.transformer, document_frequencies - 1, self.n_samples - 1) / idf
        )
        vectorizer = (self._count_node or self.node).transformer
        if has_learned_vocabulary(vectorizer):
            min_count = compute_min_document_count(vectorizer, self.n_samples - 1)
            present_ratios *= document_frequencies - 1 >= min_count
        return absent_ratios, present_ratios

    def _arrange_terms(self, baseline_mask: Array, mask: Array) -> tuple[IndexArray, Array]:
        """Return the term of each output column, and whether it is in the vocabulary `mask`.

        If `_keeps_column_positions`, an entering term takes the column of a leaving one.
        """
        terms = np.flatnonzero(baseline_mask if self._keeps_column_positions else mask)
        if self._keeps_column_positions:
            entering_terms = np.flatnonzero(mask & ~baseline_mask)
            free_columns = np.flatnonzero(~mask[terms])[: len(entering_terms)]
            terms[free_columns] = entering_terms[: len(free_columns)]
            terms = np.append(terms, entering_terms[len(free_columns) :])
        return terms, mask[terms]

    def _weight_and_normalize(self, frequencies: Matrix, column_weights: Array) -> Matrix:
        """Multiply the columns of the CSR `frequencies` in place, and normalize its rows."""
        frequencies.data *= column_weights[frequencies.indices]
        # A downstream ``TfidfTransformer`` would count an explicit zero, and take its logarithm.
        frequencies.eliminate_zeros()
        norm = getattr(self.transformer, "norm", None)
        if norm is not None:
            magnitudes = frequencies.copy()
            magnitudes.data = frequencies.data**2 if norm == "l2" else np.abs(frequencies.data)
            row_norms = (magnitudes @ np.ones(len(column_weights))) ** (0.5 if norm == "l2" else 1)
            frequencies.data *= np.repeat(safe_divide(1.0, row_norms), np.diff(frequencies.indptr))
        return sparse.csr_matrix(frequencies)


class _OccurringTermsProxy(RefitProxy):
    """Refits a ``TfidfTransformer`` without the zero columns that a count shortcut has left."""

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        self.columns = np.flatnonzero(_count_stored_entries(X.tocsr()))
        return super().fit_transform(X[:, self.columns])

    def transform(self, X: Data) -> Data:
        return super().transform(X[:, self.columns])


def _count_stored_entries(matrix: Matrix) -> IndexArray:
    """Count the stored entries in each column of a CSR `matrix`."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def _find_consumer_of_counts(node: TransformerNode) -> TransformerNode | None:
    """Return the refitted node that alone receives the output of a refitted ``CountVectorizer``."""
    if (
        type(node.transformer) is not CountVectorizer
        or node.fixed_reason
        or not node.downstream_nodes
    ):
        return None
    next_node, *later_nodes = node.downstream_nodes
    is_sole_consumer = is_directly_connected(node, next_node) and (
        later_nodes == next_node.downstream_nodes
    )
    return next_node if is_sole_consumer and not next_node.fixed_reason else None


def _find_tfidf_after_counts(node: TransformerNode) -> TransformerNode | None:
    next_node = _find_consumer_of_counts(node)
    if next_node is None or type(next_node.transformer) is not TfidfTransformer:
        return None
    return next_node if all(map(TfidfRule.supports_transformer, (node, next_node))) else None


def _is_selector_after_counts(node: TransformerNode) -> bool:
    """Return True if words leave only as zero columns, which the next node does not select."""
    next_node = _find_consumer_of_counts(node)
    return (
        next_node is not None
        and isinstance(node.transformer.min_df, Integral)
        and node.transformer.min_df == 1
        and type(next_node.transformer) in (SelectKBest, VarianceThreshold)
        and getattr(next_node.transformer, "k", 0) != "all"
        and getattr(next_node.transformer, "k", 0) < len(node.transformer.vocabulary_)
    )
