"""Test data, and helpers that operate the review widget through its front end's messages."""

import html
import json
import re

import numpy as np
import pandas as pd
from scipy.special import softmax

from skinfluence import ReviewWidget

INJECTED_MARKUP = " <b id=injected>bold</b> costs $5 or $6"


def make_noisy_classification(n=300, n_classes=3, flipped=0.15):
    """Return documents, given labels, probabilities and true labels, under a shuffled index."""
    rng = np.random.default_rng(0)
    true_classes = np.arange(n) % n_classes
    proba = softmax(rng.normal(size=(n, n_classes)) + 4 * np.eye(n_classes)[true_classes], axis=1)
    given_classes = np.where(rng.random(n) < flipped, rng.integers(n_classes, size=n), true_classes)
    class_names = np.array([f"class {k:02}" for k in range(n_classes)])
    index = rng.permutation(n) + 1000
    X = pd.Series([f"document {k}" for k in index], index)
    return (
        X,
        pd.Series(class_names[given_classes], index, name="topic"),
        proba,
        pd.Series(class_names[true_classes], index),
    )


def make_classification_review(path=None, **dataset_options):
    X, y, proba, _ = make_noisy_classification(**dataset_options)
    return ReviewWidget.from_predictions(y, proba, X, path=path)


def make_review_with_markup(path):
    X, y, proba, _ = make_noisy_classification(n=600, n_classes=6)
    return ReviewWidget.from_predictions(y + " <u>", proba, X + INJECTED_MARKUP, path=path)


def get_visible_buttons(review):
    """Return the message of each enabled button, by its caption."""
    screen = review.widget.screen
    actions = {"Undo": {"action": "undo"}} if screen["canUndo"] else {}
    if screen["position"] is not None:
        actions["Skip"] = {"action": "skip"}
    # The suggested class comes first, so that "Change to" alone selects it.
    for choice in sorted(screen["choices"], key=lambda choice: not choice["isSuggested"]):
        caption = f"{choice['verb']} {choice['text']}"
        actions[caption] = {"action": "label", "values": choice["values"]}
    identity = {"step": screen["step"], "position": screen["position"]}
    return {caption: action | identity for caption, action in actions.items()}


def send_message(review, message):
    review.widget._handle_custom_msg(json.loads(json.dumps(message)), [])


def click_button(review, caption_prefix):
    buttons = get_visible_buttons(review)
    send_message(review, next(buttons[text] for text in buttons if text.startswith(caption_prefix)))


def get_visible_html(review):
    screen = review.widget.screen
    texts = (html.escape(screen[name]) for name in ("error", "status"))
    return "\n".join([screen["questionHtml"], screen["rowHtml"], *texts])


def get_visible_text(review):
    return html.unescape(re.sub("<[^>]*>", "", get_visible_html(review)))


def get_displayed_row_index(review):
    return int(re.search(r"Row (\d+) is", get_visible_text(review))[1])


def get_remaining_error_count(review):
    return int(re.search(r"about ([\d,]+) wrong", get_visible_text(review))[1].replace(",", ""))


def submit_field_values(review, *values):
    """Type `values` into the fields, and save them. An empty field keeps its value."""
    typed_values = [str(value).strip() or None for value in values]
    message = get_visible_buttons(review)["Skip"] | {"action": "label", "values": typed_values}
    send_message(review, message)


def submit_true_labels(review, true_labels, row_count):
    for _ in range(row_count):
        submit_field_values(review, true_labels[get_displayed_row_index(review)])
