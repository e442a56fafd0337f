"""Find the minima of a function, and fit a mixture from them.

This package decides where components start, when they merge and when to stop. That is bookkeeping
on the host, in a `Domain`'s unit coordinates. The update itself is the core's.
"""
