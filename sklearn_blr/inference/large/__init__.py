"""Fit a linear model whose dense covariance would cost too much.

`choice` picks a structure, and `fit` runs one `loop` for all of them. Each structure turns the
rows' curvatures into a covariance, with independent outputs:

- `blocks` keeps a dense block for each class.
- `schur` eliminates the largest one-hot factor, which is exact.
- `implicit` only multiplies by the precision, and corrects a diagonal by conjugate gradients.
- `rotated` does the same in the eigenbasis of X'X.

A structure's matrices, its covariance and every solve stay on the device of the rows. The mean, the
weights' variances and the hyperparameters are vectors, and are kept on the host.
"""
