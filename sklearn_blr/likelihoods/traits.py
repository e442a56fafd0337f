"""What other code may ask about a likelihood, in place of its name or its class."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from sklearn_blr.data.scaling import Scaling


@dataclass(frozen=True)
class Traits:
    """The properties of a likelihood that do not depend on its parameters."""

    name: str  # as users give it, and as it is saved
    link: str  # "identity", "log" or "logit", and for a classifier also "probit" or "margin"
    _: KW_ONLY
    # The values of y: "classes", "real", "counts", "positive", "amounts" (positive or zero),
    # "shares" (between 0 and 1) or "proportions" (the same, with 0 and 1).
    support: str = "real"
    sizes: str | None = None  # what a row's size may be: "trials" or "precision"
    has_bounds: bool = False  # y is censored.
    has_extra_zeros: bool = False  # A zero is of another kind than the values near it.
    is_ordered: bool = False  # The classes are ordered, and all depend on one output.
    # The weights' posterior depends on the learnt values, and not only through its width.
    is_coupled: bool = False
    n_outputs: int = 1  # the model's outputs for each row; softmax has more than this
    output_names: tuple[str, ...] = ()  # labels for the outputs, if there are several
    user_defined: bool = False  # The loss is the user's own code.
    multiclass: bool = False  # Three or more classes are allowed.
    conjugate: bool = False  # The loss is a square, so a Gaussian posterior is exact.
    smooth: bool = True  # The loss has a second derivative, which Newton's method needs.
    convex: bool = False  # The loss is convex, and suits the regret bounds of the online solvers.
    normalized: bool = True  # The likelihood is a distribution of y, and not only a loss.
    # The loss's scale is arbitrary, so the posterior's width must come from a sandwich estimate.
    needs_sandwich: bool = False
    # The loss includes a density's normaliser, so a perfect fit does not bring it to zero.
    includes_normalizer: bool = False
    multimodal: bool = False  # A linear model's posterior can have separate modes.
    flat_intercept: bool = False  # The intercept is finite for any y, so it needs no prior.
    # If this is set, a fit tests y for overdispersion, and its warning ends with this advice.
    overdispersion_advice: str | None = None

    @property
    def is_for_classes(self) -> bool:
        return self.support == "classes"

    @property
    def is_continuous(self) -> bool:
        """Whether y has a density everywhere."""
        return self.normalized and self.support in ("real", "positive", "shares")

    @property
    def limits(self) -> tuple[float, float]:
        """The ends of y's range. The upper end of successes is a multiple of their trials."""
        low = -math.inf if self.link == "identity" else 0.0
        return low, 1.0 if self.link == "logit" else math.inf

    def is_softmax(self, n_classes: int) -> bool:
        """Return whether each of so many classes has an output of its own."""
        return n_classes > 2 and not self.is_ordered

    @property
    def has_unreliable_curvature(self) -> bool:
        """Whether a row's curvature can be negative, or tiny compared with its gradient."""
        is_not_convex = self.n_outputs > 1 or (self.link == "identity" and not self.conjugate)
        return not self.smooth or is_not_convex


@dataclass(frozen=True)
class FitContext:
    """What a likelihood needs to know about the fit that it is part of."""

    scaling: Scaling
    total_weight: float
    n_classes: int = 0  # 0 for regression
    joint: bool = False  # Whether q correlates the outputs.
    n_points: int | None = None  # quadrature points for softmax; None chooses them
    temperature: float = 1.0
    # Whether the precision is formed as a Gram matrix, which keeps half the digits that QR keeps.
    from_gram: bool = False
    has_groups: bool = False  # Whether the prior has variance components.
    is_large: bool = False  # Whether the fit has so many weights that each pass must be cheap.
    class_ranks: tuple[int, ...] | None = None  # of ordered classes, from the lowest
