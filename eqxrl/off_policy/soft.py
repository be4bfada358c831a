"""SAC's family: critics, and an actor whose entropy a learned temperature holds at a target."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl import blocks, nn
from eqxrl.blocks import Learner, Metrics, Network, ReplayBatch
from eqxrl.envs.spaces import Box
from eqxrl.off_policy.loop import AbstractOffPolicyAgent, Moment
from eqxrl.policy import Policy
from eqxrl.settings import setting


class SoftLearners(NamedTuple):
    actor: Learner
    critics: Learner
    target_critics: Any
    log_temperature: Learner

    @property
    def temperature(self) -> Float[Array, ""]:
        return jnp.exp(self.log_temperature.network.unpack())


class SoftState(NamedTuple):
    learners: SoftLearners
    replay: blocks.Replay
    collector: blocks.Collector


class AbstractSoftAgent(AbstractOffPolicyAgent[SoftState]):
    """An agent of SAC's family, with that paper's defaults. It supplies a target and two losses.

    An update trains the critics. Every `policy_delay` of those, the actor and the temperature
    follow. Then the target critics move, if it has any.
    """

    acts_in = (Box,)
    has_target_critics: ClassVar[bool] = True

    initial_temperature: float = setting(1.0, "First weight of the entropy.", above=0)
    target_entropy: float | None = setting(
        None,
        "What the temperature aims at; null is minus the number of action dimensions, or for "
        "discrete actions 0.89 of the most that there can be.",
    )
    policy_delay: int = setting(
        1, "Critic updates for each of the actor.", at_least=1, at_most=1000
    )
    num_critics: int = setting(2, "Critics that are trained together.", at_least=1, at_most=100)
    dropout: float | None = setting(
        None, "The share of the critics' units that each call drops.", at_least=0, at_most=0.99
    )
    layer_norm: bool = setting(False, "Put a layer norm before each of the critics' activations.")
    critic_obs: nn.Entries = None
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Widths of the actor and, except in simba, of each critic; null is [256,256].",
        above=0,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Other widths for the critics.", above=0
    )
    activation: nn.Activation | None = setting(
        None, "The hidden layers' nonlinearity; null is relu."
    )
    network: nn.Backbone | Callable = "mlp"  # pyright: ignore[reportIncompatibleVariableOverride]

    def __check_init__(self) -> None:
        nn.check_actor_and_critic_settings(self)

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.actor_and_critic_architecture(self, hidden_sizes=(256, 256))

    @property
    def network_options(self) -> dict[str, Any]:
        """What `nn.QActorCritic` is given beside the settings."""
        return {}

    @abc.abstractmethod
    def compute_target(
        self, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> PyTree:
        """What `compute_critic_loss` is given as its `target`."""

    @abc.abstractmethod
    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of the critics, and its metrics."""

    @abc.abstractmethod
    def compute_actor_loss(
        self, actor: Network, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of the actor, and its metrics, which must have its `entropy`."""

    def usual_entropy(self, batch: ReplayBatch) -> Any:
        """What a `target_entropy` of `None` comes to."""
        return -batch.action[0].size

    def init(self, key: PRNGKeyArray) -> SoftState:
        env_key, *keys = jax.random.split(key, 1 + self.num_critics)
        settings = {"gaussian": True, **self.network_options, **self.implied_settings}
        networks = nn.build_actor_and_critics(self.network, self.env, keys, **settings)
        actor, critics = map(self.init_learner, networks)
        target_critics = critics.target_network() if self.has_target_critics else None
        log_temperature = Learner.init(jnp.log(self.initial_temperature), optax.adam)
        learners = SoftLearners(actor, critics, target_critics, log_temperature)
        return SoftState(learners, *self.init_experience(env_key))

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> Int[Array, " step"]:
        return self.updates_modulo(clock, self.policy_delay)

    def act(self, state: SoftState, obs: PyTree[Array], now: Moment) -> Shaped[Array, "env ..."]:
        return blocks.sample_squashed(state.learners.actor.network, obs, now.key)[0]

    def update(
        self, state: SoftState, batch: ReplayBatch, now: Moment
    ) -> tuple[SoftState, Metrics]:
        target_key, actor_key, critic_key = jax.random.split(now.key, 3)
        learners, step = state.learners, (now.lr, self.max_grad_norm)
        target = self.compute_target(learners, batch, target_key)
        critics, of_critics = learners.critics.update(
            lambda critics: self.compute_critic_loss(critics, batch, target, critic_key), *step
        )
        learners = learners._replace(critics=critics)
        wanted = self.usual_entropy(batch) if self.target_entropy is None else self.target_entropy

        def update_actor(delayed: tuple[Learner, Learner]) -> Any:
            actor, metrics = delayed[0].update(
                lambda actor: self.compute_actor_loss(actor, learners, batch, actor_key), *step
            )
            # The loss `log α·(H − H̄)` lowers the temperature while the entropy is above its target.
            excess = metrics["entropy"] - wanted
            return (actor, delayed[1].update(lambda x: (x * excess, {}), now.lr)[0]), metrics

        delayed = (learners.actor, learners.log_temperature)
        (actor, log_temperature), of_actor = now.every(self.policy_delay, update_actor, delayed)
        targets = learners.target_critics
        if self.has_target_critics:
            targets = blocks.move_towards(targets, critics.network, self.tau)
        state = state._replace(learners=SoftLearners(actor, critics, targets, log_temperature))
        metrics = blocks.name_metrics(critic=of_critics, actor=of_actor)
        return state, {"temperature": learners.temperature, **metrics}

    def policy(self, state: SoftState) -> Policy:
        return self.make_policy(state, state.learners.actor.network)
