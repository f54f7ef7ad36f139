"""
Votes of a crowd
================

Which annotators are reliable, and what does their consensus gain?

The images are Alpaydin and Kaynak's digits, from scikit-learn. The crowd is simulated: its members
differ in skill and workload, and each has a digit that they often confuse. Saves crowd_votes.png.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skinfluence import aggregate_labels

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)

rng = np.random.default_rng(0)
columns = {}
for number, vote_count in enumerate(np.geomspace(8, 700, 16).astype(int)):
    item_indices = rng.choice(len(y), vote_count, replace=False)
    true_labels = y[item_indices]
    is_careful = rng.random(vote_count) < rng.uniform(0.2, 1)
    labels = np.where(is_careful, true_labels, rng.integers(10, size=vote_count))
    is_confused = (true_labels == number % 10) & (rng.random(vote_count) < 0.4)
    columns[f"worker {number}"] = pd.Series((labels + is_confused) % 10, item_indices)
votes = pd.DataFrame(columns).sort_index()
X, y = X[votes.index], y[votes.index]

result = aggregate_labels(votes, X)
majority = votes.apply(lambda row: rng.choice(row.mode()), axis=1).astype(int)
print(f"{len(votes)} images have {votes.count().sum()} votes. Accuracy of the labels, and of")
print("a classifier that is trained on them:")
for name, labels, weights in [
    ("majority vote", majority, None),
    ("consensus", result.labels["label"], result.labels["probability"]),
]:
    model = LogisticRegression(max_iter=500).fit(X, labels, sample_weight=weights)
    print(f"{name:15}{np.mean(labels == y):.3f}  {model.score(X_test, y_test):.3f}")

annotators = result.annotators.sort_values("accuracy")
true_accuracy = (votes.eq(y, axis=0).sum() / votes.count())[annotators.index]
print(f"Correlation with the true accuracies: {annotators['accuracy'].corr(true_accuracy):.3f}")

names = [f"{name} ({count} votes)" for name, count in annotators["vote_count"].items()]
figure, ax = plt.subplots(figsize=(7, 5), layout="constrained")
ax.errorbar(
    annotators["accuracy"],
    names,
    xerr=2 * annotators["accuracy_std"],
    fmt="o",
    label="Estimate, ± 2 standard errors",
)
ax.plot(true_accuracy, names, "x", color="black", zorder=3, label="Measured on the true labels")
ax.set(title="Accuracy of each annotator", xlabel="Fraction of correct votes", xlim=(0, 1))
ax.legend(loc="lower right")
figure.savefig("crowd_votes.png")
print("Saved crowd_votes.png")
