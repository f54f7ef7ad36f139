"""
A Dask cluster
==============

Distribute test rows and refits over a Dask cluster. Each worker holds the training data.
"""

import numpy as np
from dask.distributed import Client, LocalCluster
from joblib import parallel_config
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from skinfluence import InfluenceExplainer

if __name__ == "__main__":
    X, y = load_digits(return_X_y=True)
    X = X / 16
    explainer = InfluenceExplainer(LogisticRegression(max_iter=1000)).fit(X[100:], y[100:])
    serial_result = explainer.verify(X[:100], y[:100])

    # For a real cluster, pass its scheduler's address to Client instead.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster), parallel_config(backend="dask"):
        distributed_result = explainer.verify(X[:100], y[:100])

    max_difference = np.abs(distributed_result.actual - serial_result.actual).max()
    n_refits = len(distributed_result.rows)
    print(f"{n_refits} refits on 2 workers differ from the serial ones by {max_difference:.0e}.")
