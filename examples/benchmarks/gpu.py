"""Run the tests marked `gpu`, then time fits on the GPU beside the same machine's CPU."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import seconds, table, tall_table

from sklearn_blr import BLRClassifier, BLRRegressor
from sklearn_blr.backend import Place, resolve_device

SHAPES = [(400_000, 100), (1_000_000, 500)]


def rows(place: Place, shapes: list[tuple[int, int]]) -> Iterator[Any]:
    for shape in shapes:
        X, labels, values = tall_table(*shape, 0.9)
        X = X.astype(np.float32)
        for kind, y in ((BLRClassifier, labels), (BLRRegressor, values)):
            gpu, cpu = kind(), kind()
            fit_on_gpu = partial(gpu.fit, place.move(X), y)
            fit_on_gpu()  # Compiles the kernels. A fit reads its result back, which syncs.
            times = seconds(fit_on_gpu, partial(cpu.fit, X, y), repeats=3)
            gap = np.abs((gpu.posterior_.mean - cpu.posterior_.mean) / cpu.posterior_.std).max()
            yield kind.__name__, "{:,} x {}".format(*shape), *times, times[1] / times[0], gap


if __name__ == "__main__":
    try:
        device = resolve_device("cuda", None)
    except ValueError as error:
        sys.exit(str(error))
    root = Path(__file__).parents[2]
    if status := subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=root):
        sys.exit(status)
    header = ["float32", "shape", "GPU, s", "CPU, s", "speed-up", "gap in means, sds"]
    table(header, rows(device, SHAPES))
