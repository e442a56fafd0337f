"""Warnings that point at the user's line."""

from __future__ import annotations

import warnings
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the nearest caller outside this package."""
    # From Python 3.12, the `skip_file_prefixes` argument of `warn` could replace this.
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    internal = takewhile(
        lambda name: name.partition(".")[0] in ("sklearn_blr", "contextlib"), modules
    )
    warnings.warn(message, category, stacklevel=len(list(internal)) + 1)
