"""The named solvers. Each class holds the parameters of one solver."""

from sklearn_blr.solvers.parameters import (
    IVON,
    OGD,
    ONS,
    SGD,
    VOGN,
    VON,
    Adam,
    BayesBiNN,
    Dropout,
    GaussNewton,
    Newton,
    RMSprop,
    Vadam,
)

__all__ = [
    "IVON",
    "OGD",
    "ONS",
    "SGD",
    "VOGN",
    "VON",
    "Adam",
    "BayesBiNN",
    "Dropout",
    "GaussNewton",
    "Newton",
    "RMSprop",
    "Vadam",
]

# Pickles record a class's module. Giving the public path keeps them valid if a file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
