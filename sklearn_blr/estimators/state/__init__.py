"""An estimator's saved state: builtins and NumPy arrays, with a format number.

Pickles and `save` hold the same state. `schema` defines it, and the other modules write it, read
it, migrate it and validate it. No module here imports an estimator.
"""

from sklearn_blr.estimators.state.conversion import (
    export,
    export_attributes,
    refuse_newer,
    restore,
    restore_attributes,
)
from sklearn_blr.estimators.state.parameters import export_component, restore_component
from sklearn_blr.estimators.state.rollback import all_or_nothing
from sklearn_blr.estimators.state.saved_types import require
from sklearn_blr.estimators.state.schema import FORMAT, FROM_RESULT

__all__ = [
    "FORMAT",
    "FROM_RESULT",
    "all_or_nothing",
    "export",
    "export_attributes",
    "export_component",
    "refuse_newer",
    "require",
    "restore",
    "restore_attributes",
    "restore_component",
]
