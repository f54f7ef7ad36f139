"""The vocabulary that a ``CountVectorizer`` learns without some of its documents."""

from functools import cached_property
from numbers import Integral

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from ..._utils.arrays import canonicalize_sparse
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from .base import generate_hash_keys, to_float64

# A heuristic limit on documents × terms, because each document costs one sort of all terms.
_MAX_SORTED_TERM_COUNT = 2e9


def has_learned_vocabulary(vectorizer: Estimator) -> bool:
    return isinstance(vectorizer, CountVectorizer) and vectorizer.vocabulary is None


def can_removal_add_terms(vectorizer: Estimator) -> bool:
    """Return True if dropping a document can add a word to the vocabulary of `vectorizer`."""
    if not has_learned_vocabulary(vectorizer):
        return False
    has_max_df = isinstance(vectorizer.max_df, Integral) or vectorizer.max_df < 1
    return (
        has_max_df
        or vectorizer.max_features is not None
        or not isinstance(vectorizer.min_df, Integral)
    )


def compute_min_document_count(vectorizer: Estimator, n_documents: int) -> float:
    return max(1, _to_document_count(vectorizer.min_df, n_documents))


def _to_document_count(df_threshold: float, n_documents: int) -> float:
    return df_threshold if isinstance(df_threshold, Integral) else df_threshold * n_documents


class TermCounts:
    """The counts of all V terms in `documents`, before `vectorizer` limits its vocabulary."""

    def __init__(self, vectorizer: Estimator, documents: Data) -> None:
        self.vectorizer = vectorizer
        param_names = CountVectorizer().get_params().keys() - {"min_df", "max_df", "max_features"}
        self._counter = CountVectorizer(**{name: getattr(vectorizer, name) for name in param_names})
        self.counts = sparse.csr_array(canonicalize_sparse(self._counter.fit_transform(documents)))
        self.n_documents, self.n_terms = self.counts.shape
        self._document_frequencies = np.bincount(self.counts.indices, minlength=self.n_terms)
        # The dtype is scikit-learn's, because the sort's order of ties depends on it.
        self._term_totals = self.counts.sum(axis=0)
        self._stacked_counts_cache: tuple[list[str], Matrix] | None = None

    @property
    def is_exact(self) -> bool:
        """Whether `compute_change_hashes` can afford to account for ``max_features``."""
        return not self._may_exceed_max_features or (
            self.n_documents * self.n_terms <= _MAX_SORTED_TERM_COUNT
        )

    @cached_property
    def baseline_mask(self) -> Array:
        return self.select_terms(np.zeros(0, np.intp))

    def select_terms(self, dropped_indices: IndexArray) -> Array:
        """Return the mask of the vocabulary without the documents `dropped_indices`, (V,).

        Source: ``CountVectorizer._limit_features``. Its sort is not stable, so ties are reproduced
        only by sorting the same array.
        """
        document_frequencies = self._document_frequencies.copy()
        term_totals = self._term_totals.copy()
        for row_index in dropped_indices:
            entries = slice(*self.counts.indptr[row_index : row_index + 2])
            document_frequencies[self.counts.indices[entries]] -= 1
            term_totals[self.counts.indices[entries]] -= self.counts.data[entries]
        mask = self._is_within_df_bounds(
            document_frequencies, self.n_documents - len(dropped_indices)
        )
        max_features = self.vectorizer.max_features
        if max_features is not None and np.count_nonzero(mask) > max_features:
            mask[np.flatnonzero(mask)[(-term_totals[mask]).argsort()[max_features:]]] = False
        return mask

    def compute_change_hashes(self) -> Array:
        """Hash the vocabulary change from dropping each document, (n,); 0 if there is none.

        The hash sums a random key for each term that enters or leaves. A term of the dropped
        document that falls below ``min_df`` is excluded, because the first-order effect covers it.
        """
        keys = generate_hash_keys(self.n_terms)
        if_absent, if_present = self._loo_df_masks
        min_count = compute_min_document_count(self.vectorizer, self.n_documents - 1)
        becomes_rare = self._document_frequencies - 1 < min_count
        if self._may_exceed_max_features and self.is_exact:
            hashes = np.zeros(self.n_documents, np.uint64)
            for row_index, terms in enumerate(
                np.split(self.counts.indices, self.counts.indptr[1:-1])
            ):
                is_flipped = self.select_terms(np.array([row_index])) != self.baseline_mask
                is_flipped[terms] &= ~becomes_rare[terms]
                hashes[row_index] = keys[is_flipped].sum()
            return hashes
        baseline_mask = self._is_within_df_bounds(self._document_frequencies, self.n_documents)
        absent_keys = keys * (if_absent != baseline_mask)
        present_keys = keys * ((if_present != baseline_mask) & ~becomes_rare)
        occurrences = (self.counts != 0).astype(np.uint64)
        return absent_keys.sum() + occurrences @ (present_keys - absent_keys)

    def stack_with_test_counts(self, test_documents: Data) -> Matrix:
        """Return the training counts above those of `test_documents`, as float64 CSC.

        The latest result is cached, because all refits of a query have the same test rows.
        """
        test_documents = list(test_documents)
        cache = self._stacked_counts_cache
        if cache is None or cache[0] != test_documents:
            blocks = [to_float64(self.counts), to_float64(self._counter.transform(test_documents))]
            cache = self._stacked_counts_cache = test_documents, sparse.vstack(blocks, format="csc")
        return cache[1]

    @cached_property
    def _loo_df_masks(self) -> tuple[Array, Array]:
        """The terms within the bounds if they are absent from the dropped document, and if not."""
        return (
            self._is_within_df_bounds(self._document_frequencies, self.n_documents - 1),
            self._is_within_df_bounds(self._document_frequencies - 1, self.n_documents - 1),
        )

    @cached_property
    def _may_exceed_max_features(self) -> bool:
        max_features = self.vectorizer.max_features
        baseline_mask = self._is_within_df_bounds(self._document_frequencies, self.n_documents)
        candidate_count = np.any([baseline_mask, *self._loo_df_masks], axis=0).sum()
        return max_features is not None and bool(candidate_count > max_features)

    def _is_within_df_bounds(self, document_frequencies: Array, n_documents: int) -> Array:
        min_count = compute_min_document_count(self.vectorizer, n_documents)
        max_count = _to_document_count(self.vectorizer.max_df, n_documents)
        return (document_frequencies >= min_count) & (document_frequencies <= max_count)
