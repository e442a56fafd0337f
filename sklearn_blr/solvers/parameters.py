"""The parameters of each solver, beyond the estimator's `learning_rate` and `batch_size`."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator


class VON(BaseEstimator):
    """Variational online Newton: the rule with exact expectations under a Gaussian posterior.

    Parameters
    ----------
    n_points : int or "auto", default="auto"
        The number of fixed points that integrate each row's softmax: a power of two from 16 to
        65,536. "auto" takes up to 1,024, and fewer for many rows or classes. Other likelihoods
        ignore this parameter.
    """

    def __init__(self, n_points: int | str = "auto") -> None:
        self.n_points = n_points


class Newton(BaseEstimator):
    """Newton's method: the rule with the gradient and Hessian taken at the mean.

    The posterior is Laplace's approximation.
    """


class GaussNewton(BaseEstimator):
    """The rule with a full covariance, on the network linearised at the mean.

    A linear model is its own linearisation, so for a linear model this solver is `VON`.
    """


class SGD(BaseEstimator):
    """Stochastic gradient descent: the rule with a fixed covariance. It learns no posterior.

    With `momentum` it is Polyak's heavy-ball method.

    Parameters
    ----------
    momentum : float, default=0.0
        The share of the previous update that carries over, at least 0 and below 1.
    preconditioner : array or None, default=None
        The fixed covariance, of shape (d,) or (d, d), for the d weights of the scaled columns.
        None is the identity.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    epsilon : float, default=1e-08
        Added to the square root of the curvature, to avoid dividing by zero.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
        The share of the previous update that carries over, at least 0 and below 1.
    curvature_decay : float or "auto", default=0.999
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    epsilon : float, default=1e-08
        Added to the square root of the curvature, to avoid dividing by zero.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
    """Variational online Gauss-Newton (Khan et al., 2018).

    Its `momentum` acts on the natural parameters, so on the precision as well as the mean.

    Parameters
    ----------
    momentum : float, default=0.0
        The share of the previous update that carries over, at least 0 and below 1.
    curvature_decay : float or "auto", default="auto"
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    initial_curvature : float, default=0.5
        The curvature of one row's loss that is assumed for every weight at the start. A larger
        value gives the first draws a smaller variance.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` sets no limit.
    spread : float or "auto", default="auto"
        A factor on the posterior's variance. 1 is the Bayesian posterior, and less is a tempered
        (cold) one. "auto" is 1 for a linear model. For a network it is estimated from validation
        rows, which are held out for part of the fit.
    n_samples : int, default=1
        The number of draws of the weights in each step.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
    """Variational Adam (Khan et al., 2018).

    It overestimates the posterior's variance unless the minibatches are tiny.

    Parameters
    ----------
    momentum : float, default=0.9
        The share of the previous update that carries over, at least 0 and below 1.
    curvature_decay : float or "auto", default="auto"
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    initial_curvature : float, default=0.5
        The curvature of one row's loss that is assumed for every weight at the start. A larger
        value gives the first draws a smaller variance.
    spread : float or "auto", default="auto"
        A factor on the posterior's variance. 1 is the Bayesian posterior, and less is a tempered
        (cold) one. "auto" is 1 for a linear model. For a network it is estimated from validation
        rows, which are held out for part of the fit.
    n_samples : int, default=1
        The number of draws of the weights in each step.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
        The share of the previous update that carries over, at least 0 and below 1.
    curvature_decay : float or "auto", default="auto"
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    initial_curvature : float, default=0.5
        The curvature of one row's loss that is assumed for every weight at the start. A larger
        value gives the first draws a smaller variance.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` sets no limit.
    spread : float or "auto", default="auto"
        A factor on the posterior's variance. 1 is the Bayesian posterior, and less is a tempered
        (cold) one. "auto" is 1 for a linear model. For a network it is estimated from validation
        rows, which are held out for part of the fit.
    n_samples : int, default=1
        The number of draws of the weights in each step.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
    """Dropout, as a posterior in which a unit's outgoing weights are all zero or all learnt.

    Parameters
    ----------
    dropout_rate : float, default=0.1
        The probability of dropping a hidden unit or, in a linear model, a feature.
    curvature_decay : float or "auto", default="auto"
        The decay of the curvature's moving average: the share that each step keeps. "auto"
        averages over a tenth of the fit's steps, but over at least 10 and at most 1,000.
    initial_curvature : float, default=0.5
        The curvature of one row's loss that is assumed for every weight at the start. A larger
        value gives the first draws a smaller variance.
    max_step : float or None, default=1.0
        No weight moves further in a step than this times the learning rate. `None` sets no limit.
    n_samples : int, default=1
        The number of draws of the weights in each step.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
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
    """Binary weights: -1 or +1, times a fixed gain for each layer (Meng et al., 2020).

    Parameters
    ----------
    relaxation : float, default=0.5
        The temperature of the smooth function that replaces each sign during the fit. A smaller
        value is closer to a true sign. Predictions use true signs.
    n_samples : int, default=1
        The number of draws of the weights in each step.
    schedule : str, default="cosine"
        How the learning rate changes. "cosine" and "linear" lower it to zero over the fit, and
        "constant" keeps it.
    """

    def __init__(
        self, *, relaxation: float = 0.5, n_samples: int = 1, schedule: str = "cosine"
    ) -> None:
        self.relaxation = relaxation
        self.n_samples = n_samples
        self.schedule = schedule


class OGD(BaseEstimator):
    """Online gradient descent (Zinkevich, 2003): a step for each row, in their order.

    A numeric `learning_rate` is divided by the square root of the number of rows so far. With
    "auto" the rate is the radius divided by the square root of the sum of the gradients' squared
    lengths. The solver learns no posterior.

    Parameters
    ----------
    radius : float or "auto", default="auto"
        The weights are kept in a ball of this radius around zero. They are the weights of the
        scaled columns, or with ``standardize=False`` the raw weights. "auto" is 2 for regression
        and 5 for classification.
    """

    def __init__(self, *, radius: float | str = "auto") -> None:
        self.radius = radius


class ONS(BaseEstimator):
    """The online Newton step (Hazan, Agarwal and Kale, 2007). It learns no posterior.

    Each row adds its gradient's outer product, divided by `learning_rate`, to the precision. For
    classification "auto" is 2. For a squared loss "auto" adds the row's exact curvature instead,
    which is recursive least squares.

    Parameters
    ----------
    radius : float or "auto", default="auto"
        The radius of the ball that holds the weights, as in `OGD`. "auto" is 30.
    initial_precision : float, default=1.0
        The precision of every weight before the first row.
    """

    def __init__(self, *, radius: float | str = "auto", initial_precision: float = 1.0) -> None:
        self.radius = radius
        self.initial_precision = initial_precision
