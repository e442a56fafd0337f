"""The rule for models with a hidden state for each row: drifting weights, chains and mixtures.

They take `loop.step` like every other. Only the map from natural parameters to marginals is their
own: a smoother, forward-backward, or a softmax.
"""
