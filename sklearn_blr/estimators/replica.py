"""An estimator as a task takes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sklearn_blr.estimators.state import PUBLISHED


@dataclass(frozen=True)
class Replica:
    """A snapshot, so that a later fit cannot change a result that is still lazy."""

    kind: Any
    attributes: dict[str, Any]

    @classmethod
    def of(cls, estimator: Any, *published: str) -> Replica:
        """With only these of the attributes that a fit publishes."""
        dropped = PUBLISHED | {"_stream"}
        own = {name: value for name, value in vars(estimator).items() if name not in dropped}
        return cls(type(estimator), own | {name: getattr(estimator, name) for name in published})

    def restored(self) -> Any:
        estimator = self.kind.__new__(self.kind)
        vars(estimator).update(self.attributes)
        return estimator
