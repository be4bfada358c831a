"""What the default networks have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeGuard

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from eqxrl.blocks.restricted import restricted
from eqxrl.envs.spaces import Space

Architecture = tuple[tuple[str, Any], ...]


class Task(NamedTuple):
    """What a network is built for.

    Attributes:
        name: The env's name, for messages.
        observation_space: What the network sees, so with any stack of frames.
        settings: The arguments of the default network, such as `actor_obs` and `outputs`.
    """

    name: str
    observation_space: PyTree[Space]
    action_space: PyTree[Space]
    settings: Mapping[str, Any]


class AbstractDefaultNetwork(eqx.Module):
    """A network that an agent's settings describe in full, and what may take its place.

    Attributes:
        architecture: The arguments that build it again when a policy is loaded.
        is_called: Whether an agent calls the network itself, and not its fields.
    """

    architecture: eqx.AbstractVar[Architecture]
    is_called: ClassVar[bool] = True

    @classmethod
    def build(cls: Any, task: Task, key: PRNGKeyArray) -> Any:
        """The network that the task's settings describe."""
        return cls(task.observation_space, task.action_space, key=key, **task.settings)

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        """A user's network, checked to give what this class does, and kept to its entries."""
        return restricted(network, task.settings.get("actor_obs"))


def is_default(network: Any) -> TypeGuard[AbstractDefaultNetwork]:
    """Whether this is a default network. A subclass of one is the user's own code."""
    return AbstractDefaultNetwork in type(network).__bases__


def record(**arguments: Any) -> Architecture:
    """A network's arguments as its `architecture`: hashable, and without those that are `None`."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given.keys() & {"hidden_sizes", "critic_hidden_sizes", "actor_obs", "critic_obs"}:
        given[name] = tuple(given[name])
    return tuple(given.items())
