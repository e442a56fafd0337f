"""Read a `Fitted` record: the outputs at new rows, and the weights in the user's units."""

from sklearn_blr.predictors.base import NonFiniteOutput, Predictor
from sklearn_blr.predictors.linear import LinearPredictor
from sklearn_blr.predictors.network import LinearizedPredictor, SampledPredictor
from sklearn_blr.result import Fitted

__all__ = ["NonFiniteOutput", "Predictor", "predictor_for"]


def predictor_for(fitted: Fitted) -> Predictor:
    """Predict under the expectation that the fit took."""
    if fitted.family == "gaussian" and not fitted.hidden_layer_sizes:
        return LinearPredictor(fitted)
    is_full = fitted.covariance.keeps_correlations
    return LinearizedPredictor(fitted) if is_full else SampledPredictor(fitted)
