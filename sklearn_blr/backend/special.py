"""Special functions on any device."""

from __future__ import annotations

import math
from collections.abc import Callable

import scipy.special

from sklearn_blr.backend.arrays import Array, is_cupy, is_device_array, like, namespace, to_host


def _special(name: str, *, in_cupy: bool = True) -> Callable[..., Array]:
    """Wrap the function `name` of `scipy.special`, so that it runs where its last argument is.

    If the device's library lacks the function, the arguments are copied to the host and back.
    """
    on_host = getattr(scipy.special, name)

    def function(*arrays: Array) -> Array:
        last = arrays[-1]
        if not is_device_array(last):
            return on_host(*arrays)
        if in_cupy and is_cupy(last):
            import cupyx.scipy.special

            return getattr(cupyx.scipy.special, name)(*arrays)
        return like(on_host(*map(to_host, arrays)), last)

    return function


betainc = _special("betainc")
betaincinv = _special("betaincinv")
betaln = _special("betaln")
digamma = _special("digamma")
expit = _special("expit")
gammainc = _special("gammainc")
gammaincc = _special("gammaincc")
gammaincinv = _special("gammaincinv")
gammaln = _special("gammaln")
normal_cdf = _special("ndtr")
normal_log_cdf = _special("log_ndtr")
normal_ppf = _special("ndtri")
student_cdf = _special("stdtr", in_cupy=False)
student_ppf = _special("stdtrit", in_cupy=False)


def normal_pdf(z: Array) -> Array:
    return namespace(z).exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def log_sum_exp(x: Array, axis: int) -> Array:
    """Return ``log(sum(exp(x)))`` along `axis` without overflow. The axis is kept, with size 1."""
    xp = namespace(x)
    peak = xp.max(x, axis=axis, keepdims=True)
    return peak + xp.log(xp.sum(xp.exp(x - peak), axis=axis, keepdims=True))


def softmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    result = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    result /= xp.sum(result, axis=axis, keepdims=True)
    return result
