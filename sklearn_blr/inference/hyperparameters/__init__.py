"""The updates that learn hyperparameters. None of them is a step of the learning rule."""
