"""What other code may ask about a likelihood, in place of its name or its class."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from sklearn_blr.data.scaling import Scaling


@dataclass(frozen=True)
class Traits:
    """The properties of a likelihood that do not depend on its parameters."""

    name: str  # as users give it, and as it is saved
    link: str  # "identity" or "log" for a regressor; "logit", "probit" or "margin" for a classifier
    _: KW_ONLY
    support: str = "real"  # of y; also "counts" or "positive"
    n_outputs: int = 1  # of the model, not counting those of further classes
    output_names: tuple[str, ...] = ()  # labels for the outputs, if there are several
    user_defined: bool = False  # The loss is the user's own code.
    multiclass: bool = False  # It also takes three or more classes.
    conjugate: bool = False  # Its loss is a square, so a Gaussian posterior is exact.
    smooth: bool = True  # It has a second derivative, as Newton's method needs.
    convex: bool = False  # It is convex with a bounded gradient, as regret bounds need.
    normalized: bool = True  # It is a distribution of y, and not just a loss.
    # The loss's scale is arbitrary, so the posterior's width must come from a sandwich estimate.
    needs_sandwich: bool = False
    # The loss includes a density's normaliser, so a perfect fit does not bring it to zero.
    includes_normalizer: bool = False
    multimodal: bool = False  # A linear model's posterior can have separate modes.
    flat_intercept: bool = False  # Every y keeps the intercept finite, so it needs no prior.
    overdispersion_advice: str | None = None  # What to do if y varies more than it allows.

    @property
    def is_for_classes(self) -> bool:
        return self.link not in ("identity", "log")

    @property
    def has_unreliable_curvature(self) -> bool:
        """Whether a row's own curvature can be negative, or vanish beside its gradient."""
        return not self.smooth or (self.link == "identity" and not self.conjugate)


@dataclass(frozen=True)
class FitContext:
    """What a likelihood needs to know about the fit that it is part of."""

    scaling: Scaling
    total_weight: float
    n_classes: int = 0  # 0 for regression
    joint: bool = False  # Whether q correlates the outputs.
    n_points: int | None = None  # that integrate a softmax; None is automatic
    temperature: float = 1.0
    # Whether the precision is only known as a Gram matrix, with half the digits of a QR factor.
    from_gram: bool = False
    has_groups: bool = False  # Whether the prior has variance components.
