"""The parameters of each solver, beyond the estimator's `learning_rate` and `batch_size`."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator


class VON(BaseEstimator):
    """Variational online Newton: the rule with exact expectations under a Gaussian candidate.

    Parameters
    ----------
    n_points : int or "auto", default="auto"
        The number of fixed points that integrate each row's softmax: a power of two from 16 to
        65,536. "auto" takes up to 1,024, and fewer for many rows or classes. Other likelihoods need
        none.
    """

    def __init__(self, n_points: int | str = "auto") -> None:
        self.n_points = n_points


class Newton(BaseEstimator):
    """Newton's method: the rule with expectations taken at the mean. Laplace's approximation."""


class GaussNewton(BaseEstimator):
    """The rule with a full covariance, on the network linearised at the mean.

    A linear model is its own linearisation, so there it is `VON`.
    """


class SGD(BaseEstimator):
    """Gradient descent: a fixed covariance. With `momentum`, the heavy ball.

    Parameters
    ----------
    momentum : float, default=0.0
        From 0 to below 1.
    preconditioner : array or None, default=None
        The fixed covariance, of shape (d,) or (d, d), over the weights of scaled columns.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self, *, momentum: float = 0.0, preconditioner: Any = None, schedule: str = "cosine"
    ) -> None:
        self.momentum = momentum
        self.preconditioner = preconditioner
        self.schedule = schedule


class RMSprop(BaseEstimator):
    """RMSprop (Tieleman and Hinton, 2012). It learns no posterior.

    Parameters
    ----------
    curvature_decay : float or "auto", default=0.99
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    epsilon : float, default=1e-08
        Added to the root of the curvature.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        curvature_decay: float | str = 0.99,
        epsilon: float = 1e-08,
        schedule: str = "cosine",
    ) -> None:
        self.curvature_decay = curvature_decay
        self.epsilon = epsilon
        self.schedule = schedule


class Adam(BaseEstimator):
    """Adam (Kingma and Ba, 2015). It learns no posterior.

    Parameters
    ----------
    momentum : float, default=0.9
        From 0 to below 1.
    curvature_decay : float or "auto", default=0.999
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    epsilon : float, default=1e-08
        Added to the root of the curvature.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        momentum: float = 0.9,
        curvature_decay: float | str = 0.999,
        epsilon: float = 1e-08,
        schedule: str = "cosine",
    ) -> None:
        self.momentum = momentum
        self.curvature_decay = curvature_decay
        self.epsilon = epsilon
        self.schedule = schedule


class VOGN(BaseEstimator):
    """Variational online Gauss-Newton (Khan et al., 2018). Its `momentum` is natural momentum.

    Parameters
    ----------
    momentum : float, default=0.0
        From 0 to below 1.
    curvature_decay : float or "auto", default="auto"
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    initial_curvature : float, default=0.5
        Of the loss of one row, in every weight. It sets the spread of the first draws.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` lifts that.
    spread : float or "auto", default="auto"
        The share of the posterior's variance that its draws keep; 1 is Bayes. "auto" is 1 for a
        linear model. A network's is measured on rows that are held out for part of the fit.
    n_samples : int, default=1
        Draws of the weights for each step.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        momentum: float = 0.0,
        curvature_decay: float | str = "auto",
        initial_curvature: float = 0.5,
        max_step: float | None = 1.0,
        spread: float | str = "auto",
        n_samples: int = 1,
        schedule: str = "cosine",
    ) -> None:
        self.momentum = momentum
        self.curvature_decay = curvature_decay
        self.initial_curvature = initial_curvature
        self.max_step = max_step
        self.spread = spread
        self.n_samples = n_samples
        self.schedule = schedule


class Vadam(BaseEstimator):
    """Variational Adam (Khan et al., 2018). Its spread is too wide unless minibatches are tiny.

    Parameters
    ----------
    momentum : float, default=0.9
        From 0 to below 1.
    curvature_decay : float or "auto", default="auto"
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    initial_curvature : float, default=0.5
        Of the loss of one row, in every weight. It sets the spread of the first draws.
    spread : float or "auto", default="auto"
        The share of the posterior's variance that its draws keep; 1 is Bayes. "auto" is 1 for a
        linear model. A network's is measured on rows that are held out for part of the fit.
    n_samples : int, default=1
        Draws of the weights for each step.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        momentum: float = 0.9,
        curvature_decay: float | str = "auto",
        initial_curvature: float = 0.5,
        spread: float | str = "auto",
        n_samples: int = 1,
        schedule: str = "cosine",
    ) -> None:
        self.momentum = momentum
        self.curvature_decay = curvature_decay
        self.initial_curvature = initial_curvature
        self.spread = spread
        self.n_samples = n_samples
        self.schedule = schedule


class IVON(BaseEstimator):
    """Improved variational online Newton (Shen et al., 2024).

    Parameters
    ----------
    momentum : float, default=0.9
        From 0 to below 1.
    curvature_decay : float or "auto", default="auto"
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    initial_curvature : float, default=0.5
        Of the loss of one row, in every weight. It sets the spread of the first draws.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` lifts that.
    spread : float or "auto", default="auto"
        The share of the posterior's variance that its draws keep; 1 is Bayes. "auto" is 1 for a
        linear model. A network's is measured on rows that are held out for part of the fit.
    n_samples : int, default=1
        Draws of the weights for each step.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        momentum: float = 0.9,
        curvature_decay: float | str = "auto",
        initial_curvature: float = 0.5,
        max_step: float | None = 1.0,
        spread: float | str = "auto",
        n_samples: int = 1,
        schedule: str = "cosine",
    ) -> None:
        self.momentum = momentum
        self.curvature_decay = curvature_decay
        self.initial_curvature = initial_curvature
        self.max_step = max_step
        self.spread = spread
        self.n_samples = n_samples
        self.schedule = schedule


class Dropout(BaseEstimator):
    """Dropout: each unit's outgoing weights are either zero or a slab's mean.

    Parameters
    ----------
    dropout_rate : float, default=0.1
        The probability of dropping a hidden unit or, in a linear model, a feature.
    curvature_decay : float or "auto", default="auto"
        The share of the curvature that a step keeps. "auto" forgets the start in a tenth of the
        steps, and remembers at most 1,000.
    initial_curvature : float, default=0.5
        Of the loss of one row, in every weight. It sets the spread of the first draws.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` lifts that.
    n_samples : int, default=1
        Draws of the weights for each step.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self,
        *,
        dropout_rate: float = 0.1,
        curvature_decay: float | str = "auto",
        initial_curvature: float = 0.5,
        max_step: float | None = 1.0,
        n_samples: int = 1,
        schedule: str = "cosine",
    ) -> None:
        self.dropout_rate = dropout_rate
        self.curvature_decay = curvature_decay
        self.initial_curvature = initial_curvature
        self.max_step = max_step
        self.n_samples = n_samples
        self.schedule = schedule


class BayesBiNN(BaseEstimator):
    """Weights of -1 or +1, times a fixed gain for each layer (Meng et al., 2020).

    Parameters
    ----------
    relaxation : float, default=0.5
        How soft the signs are while learning. Predictions use true signs.
    n_samples : int, default=1
        Draws of the weights for each step.
    schedule : str, default="cosine"
        How the learning rate falls to zero: "cosine" or "linear". Or "constant".
    """

    def __init__(
        self, *, relaxation: float = 0.5, n_samples: int = 1, schedule: str = "cosine"
    ) -> None:
        self.relaxation = relaxation
        self.n_samples = n_samples
        self.schedule = schedule


class OGD(BaseEstimator):
    """Online gradient descent (Zinkevich, 2003): a step for each row, in their order.

    A numeric `learning_rate` is divided by the root of the number of rows so far. "auto" is the
    radius over the root of the gradients' summed squares. It learns no posterior.

    Parameters
    ----------
    radius : float or "auto", default="auto"
        Of the ball around zero that holds the weights of the scaled columns, or with
        ``standardize=False`` the raw weights. "auto" is 2 for regression and 5 for classes.
    """

    def __init__(self, *, radius: float | str = "auto") -> None:
        self.radius = radius


class ONS(BaseEstimator):
    """The online Newton step (Hazan, Agarwal and Kale, 2007). It learns no posterior.

    Each row adds its gradient's outer product over `learning_rate` to the precision. "auto" is 2
    for classes; a squared loss then adds its own curvature, which is recursive least squares.

    Parameters
    ----------
    radius : float or "auto", default="auto"
        As in `OGD`. "auto" is 30.
    initial_precision : float, default=1.0
        Of every weight, before the first row.
    """

    def __init__(self, *, radius: float | str = "auto", initial_precision: float = 1.0) -> None:
        self.radius = radius
        self.initial_precision = initial_precision
