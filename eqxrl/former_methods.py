"""Subclasses that override private methods which the built-in agents once had."""

import logging
from typing import Any

import jax

from eqxrl.blocks.transitions import ReplayBatch

# Nothing calls these any more, so an override of one would be ignored without a word.
_SUCCESSORS = {
    "_act": "act",
    "_actor_loss": "compute_actor_loss",
    "_target": "compute_target",
    "_update": "update",
}


def offer_private_loss(agent_class: Any) -> None:
    """Give a built-in agent's `compute_loss` its former name too, for `super()._loss(...)`."""

    def _loss(self: Any, *arguments: Any) -> Any:
        match arguments:
            case (network, target_network, ReplayBatch() as batch, discount):
                arguments = (network, target_network, batch._replace(discount=discount))
        return agent_class.compute_loss(self, *arguments, jax.random.key(0))

    if "compute_loss" in vars(agent_class):
        agent_class._loss = _loss


def honour_private_methods(agent_class: Any) -> None:
    """Train with a subclass's `_loss`, and warn of the overrides that cannot be honoured."""

    def compute_loss(self: Any, *arguments: Any) -> Any:
        *networks, batch, _key = arguments
        discount = [batch.discount] if isinstance(batch, ReplayBatch) else []
        return self._loss(*networks, batch, *discount)

    def is_overridden(former: str, successor: str) -> bool:
        own = vars(agent_class)
        return former in own and successor not in own and hasattr(agent_class, successor)

    if is_overridden("_loss", "compute_loss"):
        agent_class.compute_loss = compute_loss
    for former, successor in _SUCCESSORS.items():
        if is_overridden(former, successor):
            logging.getLogger("eqxrl").warning(
                f"{agent_class.__name__}.{former} is not called by the agent that it extends. To "
                f"change that part, override {successor}."
            )
