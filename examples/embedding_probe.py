"""
A probe on embeddings
=====================

Why did a linear probe on sentence embeddings misclassify a post, and which labels are wrong?

The posts are Lang's 20 Newsgroups, with about 5% of the training labels changed on
purpose. The encoder is Sentence Transformers' all-MiniLM-L6-v2, in Xenova's 23 MB ONNX
export. Both are downloads, and the encoder needs the 'embeddings' extra.
Saves embedding_probe.png.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession, SessionOptions
from sklearn.datasets import fetch_20newsgroups, load_files
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from tokenizers import Tokenizer

from skinfluence import InfluenceDisplay, InfluenceExplainer

ENCODER_REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed_texts(texts):
    """Return each text's mean token embedding, normalized to unit length."""
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER_REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(128)
    tokenizer.no_padding()
    # One short text at a time is too little work to share between threads.
    session_options = SessionOptions()
    session_options.intra_op_num_threads = 1
    encoder = InferenceSession(
        hf_hub_download(ENCODER_REPOSITORY, "onnx/model_quantized.onnx"), session_options
    )
    vectors = []
    for text in texts:
        token_ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": 0 * token_ids,
        }
        vectors.append(encoder.run(None, inputs)[0][0].mean(axis=0))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--posts", type=int, default=1000, help="how many posts to embed")
parser.add_argument("--folder", help="use your own texts: a subfolder of files for each class")
options = parser.parse_args()
if options.folder:
    posts = load_files(options.folder, encoding="utf-8", decode_error="replace")
else:
    posts = fetch_20newsgroups(remove=("headers", "footers", "quotes"))
# Both loaders shuffle the posts. Skip those with fewer than 10 words.
eligible_indices = [i for i, text in enumerate(posts.data) if len(text.split()) >= 10]
selected_indices = eligible_indices[: options.posts]
texts = np.array([" ".join(posts.data[i].split()) for i in selected_indices], object)
y = np.array(posts.target_names)[posts.target[selected_indices]]
X_train, X_test, y_true, y_test, train_texts, test_texts = train_test_split(
    embed_texts(texts), y, texts, test_size=0.1, random_state=0
)
rng = np.random.default_rng(0)
y_train = np.where(rng.random(len(y_true)) < 0.05, rng.permutation(y_true), y_true)
is_mislabeled = y_train != y_true

explainer = InfluenceExplainer(LogisticRegression(C=10, max_iter=1000)).fit(X_train, y_train)
predicted = explainer.predict(X_test)
print(f"{len(explainer.classes_)} classes; test accuracy {np.mean(predicted == y_test):.0%}.")

# The misclassified test post with the highest predicted probability.
test_index = np.argmax(explainer.predict_proba(X_test).max(axis=1) * (predicted != y_test))
test_data = X_test[[test_index]], y_test[[test_index]]
print(f"\nThis {y_test[test_index]} post was filed under {predicted[test_index]}:")
print(f"  {test_texts[test_index][:200]}")
print("\nThe most harmful training posts, by the change in its loss without each:")
for row in explainer.top_influences(*test_data, k=5, kind="harmful").itertuples():
    print(f"{row.change_if_removed:+.2f}  {row.label:26}{train_texts[row.position][:60]}")

flip = explainer.smallest_flip(X_test[[test_index]])
if flip.found:
    kept_indices = np.delete(np.arange(len(y_train)), flip.rows)
    refitted_model = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(
        X_train[kept_indices], y_train[kept_indices]
    )
    new_prediction = refitted_model.predict(test_data[0])[0]
    print(f"Refitted without {len(flip.rows)} posts, the probe says {new_prediction}.")

# These labels were changed at random. For labels from human annotators, keep the default, "any".
issues = explainer.label_issues(noise="random")
flagged_indices = issues.loc[issues["is_issue"], "position"]
n_detected = is_mislabeled[flagged_indices].sum()
print(f"\n{len(flagged_indices)} posts flagged: {n_detected} of the {is_mislabeled.sum()} changed.")
for row in issues.head().itertuples():
    print(f"{row.score:.2f}  {row.label} or {row.alternative}?  {train_texts[row.position][:50]}")

display = InfluenceDisplay.from_explainer(explainer, *test_data, texts=train_texts)
display.figure_.suptitle(f"“{test_texts[test_index][:80]}…”", fontsize=10, parse_math=False)
display.figure_.savefig("embedding_probe.png")
print("Saved embedding_probe.png")
