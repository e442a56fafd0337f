"""What each likelihood is, and the loss that a fit makes of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sklearn_blr.likelihoods.base import Likelihood, RowLoss
from sklearn_blr.likelihoods.custom import CustomLoss
from sklearn_blr.likelihoods.gaussian import (
    Gaussian,
    Heteroscedastic,
    HeteroscedasticLoss,
    SquaredLoss,
)
from sklearn_blr.likelihoods.kinked import Hinge, HingeLoss, PinballLoss, Quantile
from sklearn_blr.likelihoods.log_link import (
    Gamma,
    GammaLoss,
    NegativeBinomial,
    NegativeBinomialLoss,
    Poisson,
    PoissonLoss,
)
from sklearn_blr.likelihoods.logistic import Logistic, LogisticLoss
from sklearn_blr.likelihoods.probit import Probit, ProbitLoss
from sklearn_blr.likelihoods.student_t import StudentT, StudentTLoss


@dataclass(frozen=True)
class Kind:
    """`link` is "identity" or "log" for a regressor; "logit", "probit" or "margin" otherwise."""

    name: str
    parameters: type[Likelihood]
    loss: type[RowLoss]
    link: str
    support: str = "real"  # or "counts", "positive"
    flat_intercept: bool = False
    n_outputs: int = 1
    is_smooth: bool = True  # It has a second derivative, as Newton's method needs.
    needs_calibration: bool = False  # It is no likelihood, so its scale is arbitrary.
    overdispersion_advice: str | None = None  # What to do if y varies more than it allows.

    @property
    def is_squared(self) -> bool:
        return self.loss is SquaredLoss

    @property
    def has_wild_curvature(self) -> bool:
        """Whether a row's own curvature can be negative, or nothing beside its gradient."""
        return not self.is_smooth or (self.link == "identity" and not self.is_squared)


_KINKED: dict[str, Any] = {"is_smooth": False, "needs_calibration": True}

REGRESSION = (
    Kind("gaussian", Gaussian, SquaredLoss, "identity", flat_intercept=True),
    Kind("student_t", StudentT, StudentTLoss, "identity", flat_intercept=True),
    Kind("quantile", Quantile, PinballLoss, "identity", flat_intercept=True, **_KINKED),
    Kind("heteroscedastic", Heteroscedastic, HeteroscedasticLoss, "identity", n_outputs=2),
    Kind(
        "poisson",
        Poisson,
        PoissonLoss,
        "log",
        "counts",
        overdispersion_advice="Use likelihood='negative_binomial'.",
    ),
    Kind("negative_binomial", NegativeBinomial, NegativeBinomialLoss, "log", "counts"),
    Kind(
        "gamma",
        Gamma,
        GammaLoss,
        "log",
        "positive",
        flat_intercept=True,
        overdispersion_advice="Its tail is heavier than a gamma's: fit log(y) with 'gaussian'.",
    ),
)
CLASSIFICATION = (
    Kind("logistic", Logistic, LogisticLoss, "logit"),
    Kind("probit", Probit, ProbitLoss, "probit"),
    Kind("hinge", Hinge, HingeLoss, "margin", **_KINKED),
)


def kind_of(likelihood: Any, kinds: tuple[Kind, ...]) -> Kind:
    if not hasattr(likelihood, "loss"):
        return next(kind for kind in kinds if isinstance(likelihood, kind.parameters))
    link = likelihood.link if kinds is REGRESSION else "margin"
    if likelihood.link not in ("identity", "log"):
        raise ValueError(
            f"{type(likelihood).__name__}.link must be 'identity' or 'log'; "
            f"got {likelihood.link!r}."
        )
    return Kind(
        "custom",
        type(likelihood),
        CustomLoss,
        link,
        flat_intercept=link == "identity",
        is_smooth=False,
        needs_calibration=bool(likelihood.calibrate),
    )
