"""The named solvers. These classes hold their parameters, and `table` says what each one is."""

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

# Pickles record this path, which outlives any move of a file.
for _name in __all__:
    globals()[_name].__module__ = __name__
