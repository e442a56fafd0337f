"""Small simulated tables that the tests of terms share."""

import numpy as np
import pandas as pd

from sklearn_blr.terms import Group, Linear, Smooth


def school_terms():
    return [Smooth("age", 6), Group("school", slopes="hours"), Linear("treated")]


def schools(n_rows=240, n_schools=8):
    """Return a frame and a y that `school_terms` describes. The treatment adds 0.5."""
    rng = np.random.default_rng(0)
    level, own = rng.integers(n_schools, size=n_rows), rng.normal(size=(n_schools, 2)) * [1, 0.4]
    X = pd.DataFrame(
        {
            "age": rng.uniform(0, 3, n_rows),
            "hours": rng.normal(2, 1, n_rows),
            "school": [f"s{index}" for index in level],
            "treated": rng.choice(["no", "yes"], n_rows),
        }
    )
    f = np.sin(2 * X["age"]) + own[level, 0] + (1 + own[level, 1]) * X["hours"]
    return X, (f + 0.5 * (X["treated"] == "yes")).to_numpy() + 0.5 * rng.normal(size=n_rows)


def as_numbers(X):
    """Return that frame as an array, and the terms by index."""
    coded = X.assign(school=X["school"].str[1:].astype(int), treated=X["treated"] == "yes")
    return coded.to_numpy(float), [Smooth(0, 6), Group(2, slopes=1), Linear(3)]
