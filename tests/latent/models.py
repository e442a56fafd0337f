"""One small fitted model of each kind. Saved files depend on these rows, which must not change."""

import numpy as np
from sklearn.base import clone, is_regressor

from sklearn_blr import (
    BLRExpertAggregator,
    BLRGaussianMixture,
    BLRHiddenMarkovModel,
    BLRKalmanRegressor,
    BLRRegressor,
)
from sklearn_blr.backend import to_host
from sklearn_blr.likelihoods import StudentT

STEPS = np.arange(48)
X = np.column_stack([STEPS // 8 % 2 * 5 + STEPS * 7 % 3, STEPS * 5 % 7]).astype(float)
Y = X[:, 0] + STEPS // 6 + STEPS * 3 % 5

MODELS = {
    "kalman": BLRKalmanRegressor(),
    "kalman_counts": BLRKalmanRegressor("poisson", process_noise=1e-3, transition=0.9 * np.eye(2)),
    "kalman_outliers": BLRKalmanRegressor(StudentT(df=4), process_noise=[0, 0, np.nan]),
    "chain": BLRHiddenMarkovModel(random_state=0),
    "chain_counts": BLRHiddenMarkovModel(likelihood="poisson", solver="vb", random_state=0),
    "chain_symbols": BLRHiddenMarkovModel(likelihood="categorical", tol=1e-3, random_state=0),
    "mixture": BLRGaussianMixture(2, covariance_type="diag", batch_size=24, random_state=0),
    "mixture_vb": BLRGaussianMixture(2, solver="vb", random_state=0),
    "experts": BLRExpertAggregator(),
    "ogd": BLRRegressor(solver="ogd"),
    "ons": BLRRegressor(solver="ons"),
}


def rows_for(model):
    return X[:, :1] if getattr(model, "likelihood", "") == "categorical" else X


def fitted(name, move=np.asarray):
    model = clone(MODELS[name])
    return getattr(model, "partial_fit", model.fit)(move(rows_for(model)), move(Y))


def answers(model, move=np.asarray):
    """Its predictions, after one more batch if it takes one."""
    rows = move(rows_for(model)[4:12])
    if hasattr(model, "partial_fit"):
        model.partial_fit(rows, move(Y[4:12]))
    results = [model.predict(rows)]
    if hasattr(model, "forecast"):
        results += model.forecast(rows, return_std=True)
    if not is_regressor(model):
        results += [model.predict_proba(rows), model.score(rows)]
    return np.concatenate([to_host(result) for result in results], axis=None)
