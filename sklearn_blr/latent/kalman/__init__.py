"""Weights that drift over time: Kalman's filter and smoother, under any likelihood."""
