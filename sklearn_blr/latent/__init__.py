"""Models with a hidden variable for each row: mixtures, hidden Markov models and drifting weights.

Each fit alternates two steps. The E step infers the hidden variables, by a softmax, the
forward-backward algorithm or a Kalman smoother. Then `loop.step` moves q towards the sites that the
E step gives. Initialisation is not a step of the rule, and the experts' weights have a closed form.
"""
