"""Constants that protect the models with hidden variables from rounding."""

# A bound on the relative error of a float64 result that took many operations. It is about 450
# times the machine epsilon.
RELATIVE_ROUNDING = 1e-13
# A number of rows that is added to counts, so that a component without rows does not divide 0 by
# 0. It is too small to change any other count, and its square does not underflow.
TINY_COUNT = 1e-150
