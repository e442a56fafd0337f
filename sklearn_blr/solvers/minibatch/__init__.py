"""The solvers that take a step for each minibatch, at a rate that follows a schedule."""
