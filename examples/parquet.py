"""Fit a classifier to Parquet files that are four times the size of a cluster's memory.

The files go to a temporary directory: 4 GB of them by default, or 2 MB with --small.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.distributed import Client, LocalCluster
from scipy.special import expit

from sklearn_blr import BLRClassifier, summary

N_WORKERS, MEMORY_LIMIT, FILE_ROWS = 2, 500_000_000, 100_000  # The limit is bytes a worker.
FEATURES = [f"x{i}" for i in range(20)]
TRUTH = np.linspace(-0.5, 0.5, len(FEATURES))


def write_file(folder, number, n_rows):
    rng = np.random.default_rng(number)
    frame = pd.DataFrame(rng.standard_normal((n_rows, len(FEATURES))), columns=FEATURES)
    frame["clicked"] = rng.random(n_rows) < expit(frame.to_numpy() @ TRUTH - 1)
    # Random numbers do not compress, so trying would only cost time.
    frame.to_parquet(folder / f"{number:04}.parquet", compression=None, use_dictionary=False)


def main(folder, n_files, file_rows):
    dask.compute(*(dask.delayed(write_file)(folder, n, file_rows) for n in range(n_files)))
    size, memory = sum(path.stat().st_size for path in folder.iterdir()), N_WORKERS * MEMORY_LIMIT
    print(f"{n_files * file_rows:,} rows in {n_files} files: {size / 1e9:.3g} GB")
    print(f"{N_WORKERS} workers with {memory / 1e9:.3g} GB of memory between them")

    # Do not persist the frame: each pass reads the files again, one at a time on each worker.
    frame = dd.read_parquet(folder)
    X, y = frame[FEATURES], frame["clicked"]
    start = time.perf_counter()
    model = BLRClassifier().fit(X, y)
    print(f"\nFitted in {time.perf_counter() - start:.1f} s\n{summary(model)}")
    errors = np.abs(model.coef_[0] - TRUTH) / model.coef_std_[0]
    print(f"{np.sum(errors < 1.96)} of {len(TRUTH)} true weights are inside their 95% intervals")

    # These are Dask arrays, and nothing is read until they are computed.
    proba, std = model.predict_proba(X, return_std=True)
    rate, widest = dask.compute(proba[:, 1].mean(), std[:, 1].max())
    print(f"\nClick rate: {rate:.4f} predicted, {y.mean().compute():.4f} observed")
    print(f"The least certain probability has a standard deviation of {widest:.2g}")
    return errors


if __name__ == "__main__":  # The workers import this file.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few rows, and Dask's threads")
    with tempfile.TemporaryDirectory() as directory:
        if parser.parse_args().small:
            errors = main(Path(directory), n_files=3, file_rows=4000)
        else:
            cluster = LocalCluster(
                n_workers=N_WORKERS,
                threads_per_worker=1,
                memory_limit=MEMORY_LIMIT,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            )
            n_files = math.ceil(4 * N_WORKERS * MEMORY_LIMIT / (8 * len(FEATURES) * FILE_ROWS))
            with cluster, Client(cluster):  # The fit uses whichever client is active.
                errors = main(Path(directory), n_files, FILE_ROWS)
