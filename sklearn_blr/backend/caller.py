"""Warnings that point at the user's line."""

from __future__ import annotations

import warnings
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack


def warn_caller(message: str, category: type[Warning]) -> None:
    # Python 3.12's `skip_file_prefixes` does this.
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    ours = takewhile(lambda name: name.partition(".")[0] in ("sklearn_blr", "contextlib"), modules)
    warnings.warn(message, category, stacklevel=len(list(ours)) + 1)
