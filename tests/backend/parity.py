"""Compare what a device gives with what NumPy does."""

from numpy.testing import assert_allclose

from sklearn_blr import BLRClassifier
from sklearn_blr.backend import device_of, to_host


def every_prediction(model, X, y, *, sample_y=True):
    """Return the result of each prediction method, as one list of arrays."""
    dist = model.predict_dist(X)
    results = [model.predict(X), dist.mean(), dist.std(), dist.ppf([0, 0.3]), dist.logpdf(y)]
    results += dist.interval(0.9)
    if isinstance(model, BLRClassifier):
        results += [dist.entropy(), dist.mutual_information(), model.decision_function(X)]
        results += [model.predict_proba(X, quantiles=[0.1]), model.sample_proba(X, 2, 0)]
        return [*results, *model.predict_proba(X, return_std=True), model.predict_log_proba(X)]
    results += [dist.epistemic_std(), dist.cdf(y), dist.crps(y), dist.sample(2, 0)]
    results += [model.predict(X, quantiles=[0.1], epistemic=True)]
    results += model.predict(X, return_std=True)
    return [*results, model.sample_y(X, 2, 0)] if sample_y else results


def assert_on_the_device(device, results, expected, tolerance=1e-5):
    for ours, theirs in zip(results, expected, strict=True):
        assert device_of(ours) == device
        assert_allclose(to_host(ours), theirs, rtol=tolerance, atol=tolerance)
