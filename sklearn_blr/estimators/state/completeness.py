"""Check the saved keys that only some models have, which a type alone cannot decide.

These functions read the saved state, in the current format, after its types have been checked.
"""

from __future__ import annotations

from sklearn_blr.estimators.state.migrations import Plain
from sklearn_blr.estimators.state.saved_types import Location

_ONLINE_SOLVERS = ("ogd", "ons")  # They keep their own state in "data_site", and need no "past".
_VARIATIONAL_ATTRIBUTES = ("weight_concentration_", "mean_precision_", "degrees_of_freedom_")


def check_complete(name: str, state: Plain, at: Location) -> None:
    """Raise `InvalidState` if a value is None or absent although this model needs it."""
    attributes, fit, stream = state["attributes"], state.get("fit"), state.get("stream")
    if fit is not None:
        # Between refits, a stream's posterior comes from its filter and has no data site.
        _check_record(fit["record"], at.child("fit.record"), needs_site=stream is None)
    if stream is not None:
        _check_stream(stream, at.child("stream"))
    if name == "BLRKalmanRegressor" and "_last" in attributes:
        _check_target(attributes["_last"], at.child("_last"))
    if name == "BLRGaussianMixture" and "_candidate" in attributes:
        _check_mixture(attributes, at)


def _need(plain: Plain, key: str, at: Location) -> None:
    at.child(key).expect(plain.get(key) is not None, "present in such a model", None)


def _check_target(record: Plain, at: Location) -> None:
    if record["link"] == "identity":
        _need(record["scaling"], "target", at.child("scaling"))


def _check_record(record: Plain, at: Location, *, needs_site: bool) -> None:
    _check_target(record, at)
    if record["family"] == "switches":
        _need(record, "switches", at)
    if needs_site and (record["family"] == "gaussian" or record["solver"] in _ONLINE_SOLVERS):
        _need(record, "data_site", at)


def _check_stream(stream: Plain, at: Location) -> None:
    is_online = stream["structure"]["solver"] in _ONLINE_SOLVERS
    if is_online:
        _need(stream, "fitted", at)
    elif not stream["recent"]:
        _need(stream["summary"], "past", at.child("summary"))
    if stream["fitted"] is not None:
        _check_record(stream["fitted"], at.child("fitted"), needs_site=True)


def _check_mixture(attributes: Plain, at: Location) -> None:
    """Variational Bayes has both priors and three more attributes, and EM has none of them."""
    *_, prior, weight_prior = attributes["_candidate"]
    parts = {"_candidate.prior": prior, "_candidate.weight_prior": weight_prior}
    parts |= {name: attributes.get(name) for name in _VARIATIONAL_ATTRIBUTES}
    if any(value is not None for value in parts.values()):
        for name in parts:
            _need(parts, name, at)
