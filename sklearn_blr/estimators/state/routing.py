"""Save scikit-learn's metadata routing requests as plain dicts, without its private classes."""

from __future__ import annotations

from typing import Any

from sklearn import config_context

# Where scikit-learn keeps the requests once a ``set_*_request`` method has been called.
REQUESTS_ATTRIBUTE = "_metadata_request"

# The methods that can take metadata. Only a user's subclass can have the last five.
_METHODS = (
    *("fit", "partial_fit", "predict", "predict_proba", "score"),
    *("predict_log_proba", "decision_function", "transform", "inverse_transform", "split"),
)


def export_requests(estimator: Any) -> dict[str, dict[str, Any]]:
    """Return each method's requests, or an empty dict if the user has set none."""
    if (routing := vars(estimator).get(REQUESTS_ATTRIBUTE)) is None:
        return {}
    methods = (method for method in _METHODS if hasattr(estimator, f"set_{method}_request"))
    return {method: dict(getattr(routing, method).requests) for method in methods}


def restore_requests(estimator: Any, requests: dict[str, dict[str, Any]]) -> None:
    """Reverse `export_requests`."""
    for method, aliases in requests.items():
        with config_context(enable_metadata_routing=True):
            getattr(estimator, f"set_{method}_request")(**aliases)
