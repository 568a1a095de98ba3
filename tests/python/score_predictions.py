"""Checks that p.csv, p.jsonl and p.parquet agree, and scores them with scikit-learn."""

import json
import sys

import pandas as pd
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score

predictions = pd.read_parquet("p.parquet")
for other in [pd.read_csv("p.csv"), pd.read_json("p.jsonl", lines=True, precise_float=True)]:
    pd.testing.assert_frame_equal(predictions, other, check_dtype=False, atol=1e-7)

labels = pd.read_csv(sys.argv[1])[sys.argv[2]]
classes = sorted(labels.unique())
scores = predictions[[f"probability_{label}" for label in classes]].to_numpy()
truth = pd.get_dummies(labels)[classes].to_numpy()
if len(classes) == 2:
    scores, truth = scores[:, 1], truth[:, 1]
metrics = {
    "acc": accuracy_score(labels, predictions["prediction"]),
    "auc": roc_auc_score(truth, scores),
    "ap": average_precision_score(truth, scores),
}
print(json.dumps(metrics))
