"""Twin delayed deterministic policy gradients (Fujimoto et al. 2018), with its paper's defaults."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

import eqxrl.blocks as blocks
from eqxrl.agents.actor_critic import AbstractActorCriticAgent
from eqxrl.agents.off_policy import Moment
from eqxrl.blocks import Learner, Metrics, Network, ReplayBatch
from eqxrl.policy import Policy
from eqxrl.settings import setting


class Learners(NamedTuple):
    actor: Learner
    critics: Learner
    target_actor: Any
    target_critics: Any


class TD3State(NamedTuple):
    learners: Learners
    replay: blocks.Replay
    collector: blocks.Collector


class TD3(AbstractActorCriticAgent[TD3State]):
    """TD3 for continuous actions within bounds. It acts at random until learning starts.

    A network has an `actor`, from an observation to an action in [-1, 1], and a `critic`, from an
    observation and such an action to a value. Noise is in those units too.
    """

    usual_sizes: ClassVar = {"hidden_sizes": (400, 300)}

    batch_size: int = 100
    lr: float = 1e-3
    policy_delay: int = setting(
        2,
        "Critic updates per update of the actor and the target networks.",
        at_least=1,
        at_most=1000,
    )
    exploration_noise: float = setting(
        0.1,
        "Standard deviation of the exploration noise, for actions scaled to [-1, 1].",
        at_least=0,
    )
    target_noise: float = setting(
        0.2, "Standard deviation of the smoothing noise on the target policy's actions.", at_least=0
    )
    target_noise_clip: float = setting(
        0.5, "Clip the noise on the target policy's actions to this size.", at_least=0
    )

    def init(self, key: PRNGKeyArray) -> TD3State:
        env_key, *keys = jax.random.split(key, 1 + self.num_critics)
        actor, critics = self.init_actor_and_critics(keys)
        learners = Learners(actor, critics, actor.target_network(), critics.target_network())
        return TD3State(learners, *self.init_experience(env_key))

    def act(self, state: TD3State, obs: PyTree[Array], now: Moment) -> Float[Array, "env ..."]:
        action = blocks.apply(state.learners.actor.network, obs, key=now.key)
        return blocks.with_noise(action, now.key, self.exploration_noise)

    def update(self, state: TD3State, batch: ReplayBatch, now: Moment) -> tuple[TD3State, Metrics]:
        critic_key, actor_key = blocks.spare_keys(now.key, (2,))
        learners = state.learners

        # The critics.
        target = self.compute_target(learners, batch, now.key)
        critics, critic_metrics = learners.critics.update(
            lambda critics: self.compute_critic_loss(critics, batch, target, critic_key),
            now.lr,
            self.max_grad_norm,
        )
        learners = learners._replace(critics=critics)

        # The actor and both target networks, once in every policy_delay updates.
        def update_actor(delayed: Any) -> Any:
            actor, *targets = delayed
            actor, metrics = actor.update(
                lambda actor: self.compute_actor_loss(actor, learners, batch, actor_key),
                now.lr,
                self.max_grad_norm,
            )
            targets = blocks.move_towards(targets, [actor.network, critics.network], self.tau)
            return (actor, *targets), metrics

        delayed = (learners.actor, learners.target_actor, learners.target_critics)
        (actor, *targets), actor_metrics = now.every(self.policy_delay, update_actor, delayed)
        metrics = blocks.name_metrics(critic=critic_metrics, actor=actor_metrics)
        return state._replace(learners=Learners(actor, critics, *targets)), metrics

    def compute_target(
        self, learners: Learners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> Float[Array, " sample"]:
        """`r + γ·min Q_target(s′, π_target(s′) + ε)`, with clipped noise of its own in each row."""
        action = blocks.apply(learners.target_actor, batch.next_obs, key=key)
        action = blocks.with_noise(action, key, self.target_noise, self.target_noise_clip)
        values = blocks.critic_values(learners.target_critics, batch.next_obs, action, key)
        return batch.target(blocks.lowest(values))

    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`½·Σᵢ mean((Qᵢ(s, a) − target)²)`"""
        return blocks.critic_loss(critics, batch, target, key)

    def compute_actor_loss(
        self, actor: Network, learners: Learners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`−mean(Q₁(s, π(s)))`"""
        action, statistics = blocks.apply_in_training(actor, batch.obs, key=key)
        value, *_ = blocks.critic_values(learners.critics.network, batch.obs, action, key)
        return -value.mean(), statistics

    def policy(self, state: TD3State) -> Policy:
        return self.make_policy(state, state.learners.actor.network, self.exploration_noise)
