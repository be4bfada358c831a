"""Subclasses that were written for the first release, and override its private methods."""

import contextvars
import inspect
import logging
from typing import Any

import jax

from eqxrl.blocks.transitions import ReplayBatch
from eqxrl.settings import settings_of

# Nothing calls these any more, so an override of one would be ignored without a word.
_SUCCESSORS = {
    "_act": "act",
    "_actor_loss": "compute_actor_loss",
    "_learning_rates": "lr_schedule",
    "_legal": "compute_loss",
    "_read": "compute_loss",
    "_sample": "compute_actor_loss",
    "_target": "compute_target",
    "_update": "update",
}
# Settings that the built-in agents have gained. A subclass may have had its own of the same name.
_NEWER = (
    *("actor_obs", "channels_first", "clip_value", "critic_hidden_sizes", "critic_obs", "dropout"),
    *("frame_stack", "layer_norm", "loss", "lr_schedule", "munchausen", "noisy", "num_critics"),
    *("normalize_advantage", "prioritized", "reward_scale", "target_kl", "updates_per_step"),
    *("initial_std", "squash", "state_dependent_std"),
)

_key: contextvars.ContextVar[Any] = contextvars.ContextVar("key", default=None)
"""The key of the update that a `_loss` is running for, which has no argument for it."""


def offer_private_loss(agent_class: Any) -> None:
    """Give a built-in agent's `compute_loss` its former name too, for `super()._loss(...)`."""

    def _loss(self: Any, *arguments: Any) -> Any:
        match arguments:
            case (network, target_network, ReplayBatch() as batch, discount):
                arguments = (network, target_network, batch._replace(discount=discount))
        key = jax.random.key(0) if _key.get() is None else _key.get()
        return agent_class.compute_loss(self, *arguments, key)

    if "compute_loss" in vars(agent_class):
        agent_class._loss = _loss


def honour_private_methods(agent_class: Any) -> None:
    """Train with a subclass's `_loss`, and warn of what cannot be honoured."""

    def compute_loss(self: Any, *arguments: Any) -> Any:
        *networks, batch, key = arguments
        discount = [batch.discount] if isinstance(batch, ReplayBatch) else []
        before = _key.set(key)
        try:
            return self._loss(*networks, batch, *discount)
        finally:
            _key.reset(before)

    def is_overridden(former: str, successor: str) -> bool:
        """A mixin counts too, wherever it comes before the class that has the successor."""
        places = [vars(each) for each in agent_class.__mro__]
        first = next((place for place in places if former in place or successor in place), {})
        return former in first and successor not in first and hasattr(agent_class, successor)

    name, warn = agent_class.__name__, logging.getLogger("eqxrl").warning
    extends_built_in = any(x.__module__.startswith("eqxrl.agents.") for x in agent_class.__mro__)
    for former, successor in _SUCCESSORS.items():
        if extends_built_in and is_overridden(former, successor):
            warn(f"{name}.{former} is not called. To change that part, override {successor}.")
    inherited, declared = settings_of(agent_class), inspect.get_annotations(agent_class)
    for each in inherited.keys() & vars(agent_class).keys() - declared.keys():
        warn(f"{name}.{each} is ignored, as {each} is a setting. Annotate it, or rename it.")
    if is_overridden("_loss", "compute_loss"):
        agent_class.compute_loss = compute_loss
        for each in inherited.keys() & declared.keys() & {*_NEWER}:
            warn(
                f"{name} declares {each}, which the agent that it extends applies too. If its "
                "_loss applies it as well, leave that out."
            )
