"""The best policy that each run of a block has shown in its evaluations."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from eqxrl.policy import Policy
from eqxrl.storage.checkpoints import from_raw
from eqxrl.storage.layouts import raw_arrays


class BestPolicies:
    """One batch of policies on the host, however many evaluations there are.

    Args:
        shapes: Those of the block's policies.

    Attributes:
        held: The lanes whose best is here. That of another came before an extension, if at all.
    """

    held: Bool[np.ndarray, " lane"]

    def __init__(self, shapes: Policy) -> None:
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        raw = jax.eval_shape(raw_arrays, self._shapes)
        self._arrays = {name: np.zeros(x.shape, x.dtype) for name, x in raw.items()}
        self.held = np.zeros(len(shapes.exploration), bool)

    def offer(
        self,
        policies: Policy,
        scores: Float[np.ndarray, " run"],
        earlier: Float[np.ndarray, "run point"],
    ) -> None:
        """Of policies that score alike, the first is kept."""
        record = np.where(np.isnan(earlier), -np.inf, earlier).max(axis=1)
        better = np.flatnonzero(scores > record)
        if better.size:
            self.held[better] = True
            for name, leaf in raw_arrays(policies).items():
                self._arrays[name][better] = np.asarray(leaf)[better]

    def policies(self) -> Policy:
        return from_raw(self._arrays, self._shapes)

    def saved(self) -> dict[str, Any]:
        return {"held": self.held, "policy": self._arrays}

    def restore(self, saved: dict[str, Any]) -> None:
        self.held, self._arrays = jax.tree.map(np.array, (saved["held"], saved["policy"]))
