"""What the default networks have in common."""

from typing import Any

import equinox as eqx

Architecture = tuple[tuple[str, Any], ...]


class AbstractDefaultNetwork(eqx.Module):
    """A network that an agent's settings can describe in full.

    Attributes:
        architecture: The arguments that build it again when a policy is loaded.
    """

    architecture: eqx.AbstractVar[Architecture]


def is_default(network: Any) -> bool:
    """Whether this is a default network. A subclass of one is the user's own code."""
    return AbstractDefaultNetwork in type(network).__bases__
