"""A multilayer perceptron: its architecture, and the sums over rows that its solvers need."""
