"""The parts of `partial_fit` that do not depend on the kind of target."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sklearn_blr.backend import Device
from sklearn_blr.data import Rows
from sklearn_blr.estimators.attributes import as_kept, fitted_attributes
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream import CorrectedStream, Stream
from sklearn_blr.inference.stream.plan import (
    learns_a_gaussian,
    plan_stream,
    refuse_change,
    structure_of_result,
    structure_of_settings,
)
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.likelihoods.registry import with_learnt_values
from sklearn_blr.predictive.calibration import calibrated
from sklearn_blr.result import FitResult
from sklearn_blr.solvers.table import SOLVERS, spec_of
from sklearn_blr.terms.encoding import Encoding


def can_stream(estimator: Any) -> bool:
    """Return True if the estimator's solver supports `partial_fit`, or raise AttributeError.

    An unknown solver passes here, so that it is refused with the other invalid parameters.
    """
    solver = estimator.solver
    spec = spec_of(SOLVERS.get(solver) if isinstance(solver, str) else type(solver))
    if spec and not (learns_a_gaussian(spec) or spec.is_online):
        raise AttributeError(
            f"partial_fit updates a Gaussian posterior, which solver={spec.name!r} does not "
            "learn. Use solver='auto' or 'ivon', or warm_start=True with fit."
        )
    return True


def stream_to_continue(
    estimator: Any, likelihood: Likelihood, settings: Settings, rows: Rows
) -> tuple[Stream, Settings]:
    """Return the stream that new rows will join, and the settings with every "auto" resolved.

    This is the estimator's stream if it has one. Otherwise a new stream starts from the last `fit`,
    or from nothing. A parameter that cannot change in mid-stream is refused here.
    """
    stream = vars(estimator).get("_stream")
    result = vars(estimator).get("_result")  # of a `fit`, or of a model that was loaded
    earlier: dict[str, Any] = {}
    if stream is not None:
        earlier = stream.structure
    elif estimator._is_fitted:
        result = estimator._result
        earlier = structure_of_result(result, estimator.likelihood_)
    settings = plan_stream(settings, earlier, rows.n_rows, rows.X.shape[1], settings.n_classes)
    structure = structure_of_settings(settings, likelihood)
    refuse_change(earlier, structure)
    stream = stream or Stream.after(result, structure, settings)
    return CorrectedStream.of(stream, result, settings, calibrated), settings


@dataclass(frozen=True)
class DeferredAttributes:
    """The fitted attributes of a stream, which are computed when one of them is first read.

    A caller who feeds many batches between predictions then pays for one posterior, not for many.
    """

    stream: Stream
    settings: Settings
    likelihood: Likelihood
    dtype: str
    device: Device
    encoding: Encoding | None

    @cached_property
    def _result(self) -> FitResult:
        with np.errstate(all="ignore"), self.device.active():
            return as_kept(self.stream.posterior(self.settings, self.device))

    @cached_property
    def _all(self) -> dict[str, Any]:
        likelihood = with_learnt_values(self.likelihood, self._result.likelihood)
        return fitted_attributes(self._result, likelihood, self.dtype, self.encoding)

    def including(self, name: str) -> dict[str, Any]:
        """Return attributes by name, with `name` among them if the model has it.

        A prediction reads only the result, and so does not wait for the summaries of the weights.
        """
        return {name: self._result} if name == "_result" else self._all

    @cached_property
    def saved_stream(self) -> Stream:
        """The stream without its rows, which takes a refit."""
        with np.errstate(all="ignore"):
            return self.stream.without_rows(self.settings)
