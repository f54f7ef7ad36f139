"""Data sets with several votes per item and trusted labels, real and simulated.

`real_errors.py` credits the real votes. The simulated ones are drawn for real texts and images.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import data
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

# Each set's kind of annotator, and its file.
TEXT_SETS = {
    "polarity": ("crowd", "polarity_crowd"),
    "tweets": ("crowd", "tweets_crowd"),
    "CEBaB food": ("crowd", "cebab_food_crowd"),
    "DynaSent": ("crowd", "dynasent_crowd"),
    "emotions": ("models", "emotion_llm"),
    "CEBaB service": ("models", "cebab_service_llm"),
    "questions": ("rules", "trec_functions"),
}
# These sets played no part in the design of the method.
HELD_OUT_NAMES = ("DynaSent", "CEBaB service")
VOTES_PER_ITEM = (1.5, 3)


class VoteSet(NamedTuple):
    name: str
    kind: str
    X: Any
    # Columns item, annotator and label. Items are row indices of X, and labels class indices.
    votes: pd.DataFrame
    true_labels: np.ndarray

    def sample_votes(self, votes_per_item, seed) -> "VoteSet":
        """Keep up to `votes_per_item` random votes of each item; 1.5 means one or two."""
        rng = np.random.default_rng(seed)
        max_counts = np.floor(votes_per_item + rng.random(len(self.true_labels)))
        votes = self.votes.sample(frac=1, random_state=seed)
        is_kept = votes.groupby("item").cumcount() < max_counts[votes["item"]]
        return self._replace(votes=votes[is_kept].sort_index())

    def select_items(self, is_selected) -> "VoteSet":
        votes = self.votes[is_selected[self.votes["item"]]]
        votes = votes.assign(item=(np.cumsum(is_selected) - 1)[votes["item"]])
        return self._replace(
            X=self.X[is_selected], votes=votes, true_labels=self.true_labels[is_selected]
        )

    def iter_samples(self, seeds) -> Iterator[tuple[Any, "VoteSet"]]:
        """Yield a sample per seed for each of `VOTES_PER_ITEM` that drops votes, then all votes."""
        for votes_per_item in VOTES_PER_ITEM:
            if votes_per_item < self.votes["item"].value_counts().max():
                for seed in seeds:
                    yield votes_per_item, self.sample_votes(votes_per_item, seed)
        yield "all", self


def load_real_sets(directory, text_features="MiniLM") -> Iterator[VoteSet]:
    songs = pd.read_csv(directory / "music_songs.csv.gz", index_col="id")
    votes = pd.read_csv(directory / "music_votes.csv.gz")
    votes = votes.rename(columns={"id": "item", "class": "label"})
    songs = songs.loc[votes["item"].unique()]
    X = scale(songs.filter(like="feature").to_numpy())
    yield _build_vote_set("songs", "crowd", X, votes, songs["class"])
    for name, (kind, file_name) in TEXT_SETS.items():
        table = pd.read_csv(directory / f"{file_name}.csv.gz", index_col="item")
        X = (
            data.load_or_compute_embeddings(table["text"], file_name)
            if text_features == "MiniLM"
            else TfidfVectorizer(min_df=2).fit_transform(table["text"])
        )
        votes = pd.read_csv(directory / f"{file_name}_votes.csv.gz")
        yield _build_vote_set(name, kind, X, votes, table["true"])


def simulate_sets(directory, seed) -> Iterator[VoteSet]:
    """Yield keyword rules and model panels for real texts, and crowds for real images."""
    rng = np.random.default_rng(seed)
    for name, file_name in [
        ("text messages", "sms_rules"),
        ("film reviews", "vader_movies"),
        ("ChemProt", "chemprot_rules"),
    ]:
        table = pd.read_csv(directory / f"{file_name}.csv.gz")
        X = data.load_or_compute_embeddings(table["text"], file_name)
        y = np.unique(table["true"], return_inverse=True)[1]
        yield _select_voted_items(name, "rules", X, _simulate_rules(table["text"], y, rng), y)
        yield _select_voted_items(name, "models", X, _simulate_panel(X, y, rng), y)
    X, y = load_digits(return_X_y=True)
    yield _select_voted_items("digits", "crowd", X / 16, _simulate_crowd(y, rng), y)
    yield _select_voted_items("digits, unbiased", "crowd", X / 16, _simulate_crowd(y, rng, 0), y)
    parity_votes = _simulate_crowd(y % 2, rng, 0)
    yield _select_voted_items("parity, unbiased", "crowd", X / 16, parity_votes, y % 2)
    y = (y == 8).astype(int)
    yield _select_voted_items("eights", "crowd", X / 16, _simulate_crowd(y, rng), y)


def _simulate_rules(texts, y, rng, rules_per_class=10):
    """Return a wide table of one-class rules, whose keywords are chosen on 300 labelled texts."""
    has_word = CountVectorizer(binary=True, min_df=10).fit_transform(texts).toarray()
    sample = rng.choice(len(y), 300, replace=False)
    columns = []
    for label in np.unique(y):
        is_member = y[sample] == label
        counts = has_word[sample].sum(axis=0)
        z_scores = (is_member - is_member.mean()) @ has_word[sample] / np.sqrt(counts + 1)
        for word_index in np.argsort(-z_scores)[: rng.integers(2, 2 * rules_per_class)]:
            columns.append(np.where(has_word[:, word_index], label, -1))
    return np.column_stack(columns)


def _simulate_panel(X, y, rng, family_count=3):
    """Return the votes of families of biased classifiers. A family shares its training rows."""
    columns = []
    for _ in range(family_count):
        is_first_of_class = ~pd.Series(y).duplicated()
        is_train = is_first_of_class | (rng.random(len(y)) < rng.uniform(0.03, 0.2))
        model = LogisticRegression(C=30, class_weight="balanced", max_iter=1000)
        logits = model.fit(X[is_train], y[is_train]).predict_log_proba(X)
        for _ in range(rng.integers(1, 5)):
            bias = rng.normal(0, 0.7, logits.shape[1])
            noise = rng.uniform(0.3, 1.2) * rng.normal(size=logits.shape)
            columns.append(np.argmax(logits + bias + noise, axis=1))
    return np.column_stack(columns)


def _simulate_crowd(y, rng, bias_sd=0.7, annotator_count=60, votes_per_item=5):
    """Return the votes of a crowd with unequal workloads, class biases, and a fifth of spammers."""
    class_count = y.max() + 1
    workloads = rng.lognormal(0, 1.2, annotator_count)
    skills = rng.gamma(6, 0.3 * np.log(class_count + 1), annotator_count)
    skills[rng.random(annotator_count) < 0.2] = 0
    biases = rng.normal(0, bias_sd, (annotator_count, class_count))
    table = np.full((len(y), annotator_count), -1)
    for item_index, label in enumerate(y):
        annotators = rng.choice(
            annotator_count, votes_per_item, replace=False, p=workloads / workloads.sum()
        )
        logits = biases[annotators]
        logits[:, label] += skills[annotators] * rng.gamma(4, 0.25)
        table[item_index, annotators] = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    return table


def _select_voted_items(name, kind, X, table, y):
    """Build the set from a wide `table` in which -1 is no vote, without the items that lack one."""
    has_vote = (table >= 0).any(axis=1)
    table = table[has_vote]
    items, annotators = np.nonzero(table >= 0)
    votes = pd.DataFrame({"item": items, "annotator": annotators, "label": table[table >= 0]})
    return VoteSet(f"{name} ({kind})", kind, X[has_vote], votes, y[has_vote])


def _build_vote_set(name, kind, X, votes, true_labels):
    classes = np.unique(true_labels)
    encoded_votes = pd.DataFrame(
        {
            "item": true_labels.index.get_indexer(votes["item"]),
            "annotator": pd.factorize(votes["annotator"])[0],
            "label": np.searchsorted(classes, votes["label"]),
        }
    )
    return VoteSet(name, kind, X, encoded_votes, np.searchsorted(classes, true_labels))
