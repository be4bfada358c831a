"""Twin delayed deterministic policy gradients (Fujimoto et al. 2018), with its paper's defaults."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Box, Policy, Report, blocks, nn, setting

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves


class Learners(NamedTuple):
    actor: blocks.Learner
    critics: blocks.Learner
    target_actor: Any
    target_critics: Any


class TD3State(NamedTuple):
    learners: Learners
    replay: blocks.Replay
    collector: blocks.Collector


class TD3(AbstractAgent[TD3State]):
    """TD3 for continuous actions within bounds. It acts at random until learning starts.

    A network has an `actor`, from an observation to an action in [-1, 1], and a `critic`, from an
    observation and such an action to a value. Noise is in those units too.
    """

    acts_in = (Box,)

    total_timesteps: int = 100_000
    num_envs: int = 1
    buffer_size: int = 1_000_000
    batch_size: int = 100
    learning_starts: int = 1000
    training_interval: int = 1
    tau: float = 0.005
    policy_delay: int = setting(
        2, "Critic updates for each of the actor and the targets.", at_least=1, at_most=1000
    )
    exploration_noise: float = setting(0.1, "Spread of the noise in acting.", at_least=0)
    target_noise: float = setting(0.2, "Spread of the noise on a target's action.", at_least=0)
    target_noise_clip: float = setting(0.5, "Largest size of that noise.", at_least=0)
    lr: float = 1e-3
    anneal_lr: bool = False
    gamma: float = 0.99
    reward_scale: float = setting(1.0, "What rewards are multiplied by in targets.", above=0)
    max_grad_norm: float = math.inf
    actor_obs: nn.Entries = None
    critic_obs: nn.Entries = None
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the actor and of each critic; null is [400,300].", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation")
        blocks.check_bounded(self.env)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * VECTOR_STEPS

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.architecture(self, hidden_sizes=(400, 300), activation="relu")

    def init(self, key: PRNGKeyArray) -> TD3State:
        env_key, *keys = jax.random.split(key, 3)
        one, twin = (
            nn.build_network(self.network, nn.QActorCritic, self.env, x, **self.implied_settings)
            for x in keys
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.adam
        actor, critics = (
            blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.adam)
            for network in (one.actor, (one.critic, twin.critic))
        )
        collector = blocks.Collector.init(
            self.env, env_key, self.num_envs, normalize_obs=self.normalize_obs
        )
        replay = blocks.Replay.init(collector.envs.blank_transition(self.env), self.buffer_size)
        learners = Learners(actor, critics, actor.target_network(), critics.target_network())
        return TD3State(learners, replay, collector)

    def step(
        self, state: TD3State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[TD3State, Report]:
        lr = self.lr * (1 - iteration / self.iterations) if self.anneal_lr else self.lr

        def vector_step(state: TD3State, inputs: Any) -> Any:
            plan, chance, warming_up, earlier_updates, (act_key, learn_key) = inputs
            action = jax.vmap(state.learners.actor.network)(state.collector.obs)
            action = _with_noise(action, act_key, self.exploration_noise, jnp.inf)
            action = jnp.where(warming_up, blocks.uniform_like(action, act_key), action)
            collector, new, episodes = state.collector.step(self.env, action, chance, squashed=True)
            replay = state.replay.add(new, plan.position)

            def update(index: Int[Array, ""], learners: Learners) -> Any:
                batch = collector.normalize(replay.take(plan.indices[index]))
                due = (earlier_updates + index + 1) % self.policy_delay == 0
                return self._update(learners, batch, due, lr, jax.random.fold_in(learn_key, index))

            learners, metrics = blocks.repeat(
                plan.updates, update, state.learners, at_most=len(plan.indices)
            )
            return TD3State(learners, replay, collector), (episodes, metrics)

        clock = blocks.Clock(iteration, VECTOR_STEPS, self.num_envs)
        replay_key, env_key, noise_key = jax.random.split(key, 3)
        every, after = self.training_interval, self.learning_starts
        inputs = (
            state.replay.plan(clock, replay_key, self.batch_size, every=every, after=after),
            state.collector.envs.draw_chance(self.env, env_key, VECTOR_STEPS),
            clock.env_steps() < self.learning_starts,
            clock.count_modulo(self.training_interval, self.policy_delay),
            jax.random.split(noise_key, (VECTOR_STEPS, 2)),
        )
        state, (episodes, metrics) = blocks.scan(vector_step, state, inputs)
        return state, Report(episodes, metrics)

    def policy(self, state: TD3State) -> Policy:
        return Policy(
            state.learners.actor.network,
            self.env.observation_space,
            self.env.action_space,
            normalizer=state.collector.normalizer,
            exploration=self.exploration_noise,
            squashed=True,
        )

    def _update(
        self,
        learners: Learners,
        batch: blocks.Transition,
        actor_is_due: Bool[Array, ""],
        lr: Float[ArrayLike, ""],
        key: PRNGKeyArray,
    ) -> tuple[Learners, dict[str, Array]]:
        target = self._target(learners, batch, key)
        critics, of_critics = learners.critics.update(
            lambda critics: blocks.critic_loss(critics, batch, target), lr, self.max_grad_norm
        )

        def update_actor(_: Int[Array, ""], delayed: Any) -> Any:
            actor, *targets = delayed
            actor, metrics = actor.update(
                lambda actor: actor_loss(actor, critics.network.unpack()[0], batch.obs),
                lr,
                self.max_grad_norm,
            )
            targets = blocks.move_towards(targets, [actor.network, critics.network], self.tau)
            return (actor, *targets), metrics

        delayed = (learners.actor, learners.target_actor, learners.target_critics)
        (actor, *targets), of_actor = blocks.repeat(
            actor_is_due.astype(jnp.int32), update_actor, delayed, at_most=1
        )
        metrics = blocks.name_metrics(critic=of_critics, actor=of_actor)
        return Learners(actor, critics, *targets), metrics

    def _target(
        self, learners: Learners, batch: blocks.Transition, key: PRNGKeyArray
    ) -> Float[Array, " sample"]:
        """`r + γ·min Q_target(s′, π_target(s′) + ε)`, with clipped noise of its own in each row."""
        action = jax.vmap(learners.target_actor)(batch.next_obs)
        action = _with_noise(action, key, self.target_noise, self.target_noise_clip)
        values = blocks.critic_values(learners.target_critics.unpack(), batch.next_obs, action)
        terminal = batch.terminated if self.bootstrap_truncation else batch.ended
        reward = batch.reward * self.reward_scale
        return blocks.td_target(reward, jnp.minimum(*values), terminal, self.gamma)


def _with_noise(
    action: Float[Array, "*shape"],
    key: PRNGKeyArray,
    spread: Float[ArrayLike, ""],
    limit: Float[ArrayLike, ""],
) -> Float[Array, "*shape"]:
    noise = spread * jax.random.normal(key, (action.size,), action.dtype).reshape(action.shape)
    return jnp.clip(action + jnp.clip(noise, jnp.negative(limit), limit), -1, 1)


def actor_loss(
    actor: Any, critic: Any, obs: PyTree[Array]
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """`−mean(Q₁(s, π(s)))`"""
    return -jax.vmap(critic)(obs, jax.vmap(actor)(obs)).mean(), {}
