"""
Quick start
===========

Which training rows are behind a wrong diagnosis? Saves quick_start.png.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skinfluence import InfluenceDisplay, InfluenceExplainer, VerificationDisplay

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
y = y.map({0: "malignant", 1: "benign"})
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

model = make_pipeline(StandardScaler(), LogisticRegression())
explainer = InfluenceExplainer(model).fit(X_train, y_train)

is_misclassified = explainer.predict(X_test) != y_test
test_row, test_label = X_test[is_misclassified].head(1), y_test[is_misclassified].head(1)
predicted_label = explainer.predict(test_row)[0]
print(f"Test row {test_row.index[0]} is {test_label.item()}, but predicted {predicted_label}.")
print("Dropping one training row changes its loss by:\n")
print(explainer.top_influences(test_row, test_label, k=5).to_string(index=False))

result = explainer.verify(test_row, test_label)
print(
    f"\nAgainst {len(result.rows)} exact refits, the relative error is {result.relative_error:.1g}."
)

figure, (influence_ax, verification_ax) = plt.subplots(1, 2, figsize=(9.5, 4), layout="constrained")
InfluenceDisplay.from_explainer(explainer, test_row, test_label, ax=influence_ax)
display = VerificationDisplay(predicted=result.predicted, actual=result.actual, r2=result.r2)
display.plot(verification_ax)
verification_ax.set_title("Estimates against exact refits", fontsize=11)
figure.savefig("quick_start.png", dpi=100)
print("Saved quick_start.png")
