"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), and its defaults."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Box, Policy, Report, blocks, nn, setting

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves


class Learners(NamedTuple):
    actor: blocks.Learner
    critics: blocks.Learner
    target_critics: Any
    log_temperature: blocks.Learner


class SACState(NamedTuple):
    learners: Learners
    replay: blocks.Replay
    collector: blocks.Collector


class SAC(AbstractAgent[SACState]):
    """SAC for continuous actions within bounds. It acts at random until learning starts.

    A network has an `actor`, from an observation to a distribution that `tanh` then squashes, and
    a `critic`, from an observation and an action in [-1, 1] to a value.
    """

    acts_in = (Box,)

    total_timesteps: int = 100_000
    num_envs: int = 1
    buffer_size: int = 1_000_000
    batch_size: int = 256
    learning_starts: int = 1000
    training_interval: int = 1
    tau: float = 0.005
    initial_temperature: float = setting(1.0, "First weight of the entropy.", above=0)
    target_entropy: float | None = setting(
        None, "What the temperature aims at; null is minus the number of action dimensions."
    )
    lr: float = 3e-4
    anneal_lr: bool = False
    gamma: float = 0.99
    reward_scale: float = setting(1.0, "What rewards are multiplied by in targets.", above=0)
    max_grad_norm: float = math.inf
    actor_obs: nn.Entries = None
    critic_obs: nn.Entries = None
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the actor and of each critic; null is [256,256].", above=0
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
        return nn.architecture(self, hidden_sizes=(256, 256), activation="relu")

    def init(self, key: PRNGKeyArray) -> SACState:
        env_key, *keys = jax.random.split(key, 3)
        settings = {"gaussian": True, **self.implied_settings}
        one, twin = (
            nn.build_network(self.network, nn.QActorCritic, self.env, x, **settings) for x in keys
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.adam
        actor, critics = (
            blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.adam)
            for network in (one.actor, (one.critic, twin.critic))
        )
        log_temperature = blocks.Learner.init(jnp.log(self.initial_temperature), optax.adam)
        collector = blocks.Collector.init(
            self.env, env_key, self.num_envs, normalize_obs=self.normalize_obs
        )
        replay = blocks.Replay.init(collector.envs.blank_transition(self.env), self.buffer_size)
        learners = Learners(actor, critics, critics.target_network(), log_temperature)
        return SACState(learners, replay, collector)

    def step(
        self, state: SACState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[SACState, Report]:
        lr = self.lr * (1 - iteration / self.iterations) if self.anneal_lr else self.lr

        def vector_step(state: SACState, inputs: Any) -> Any:
            plan, chance, warming_up, (act_key, learn_key) = inputs
            action, _ = self._sample(state.learners.actor.network, state.collector.obs, act_key)
            action = jnp.where(warming_up, blocks.uniform_like(action, act_key), action)
            collector, new, episodes = state.collector.step(self.env, action, chance, squashed=True)
            replay = state.replay.add(new, plan.position)

            def update(index: Int[Array, ""], learners: Learners) -> Any:
                batch = collector.normalize(replay.take(plan.indices[index]))
                return self._update(learners, batch, lr, jax.random.fold_in(learn_key, index))

            learners, metrics = blocks.repeat(
                plan.updates, update, state.learners, at_most=len(plan.indices)
            )
            return SACState(learners, replay, collector), (episodes, metrics)

        clock = blocks.Clock(iteration, VECTOR_STEPS, self.num_envs)
        replay_key, env_key, noise_key = jax.random.split(key, 3)
        every, after = self.training_interval, self.learning_starts
        inputs = (
            state.replay.plan(clock, replay_key, self.batch_size, every=every, after=after),
            state.collector.envs.draw_chance(self.env, env_key, VECTOR_STEPS),
            clock.env_steps() < self.learning_starts,
            jax.random.split(noise_key, (VECTOR_STEPS, 2)),
        )
        state, (episodes, metrics) = blocks.scan(vector_step, state, inputs)
        return state, Report(episodes, metrics)

    def policy(self, state: SACState) -> Policy:
        spaces = (self.env.observation_space, self.env.action_space)
        actor = state.learners.actor.network
        return Policy(actor, *spaces, normalizer=state.collector.normalizer, squashed=True)

    def _update(
        self,
        learners: Learners,
        batch: blocks.Transition,
        lr: Float[ArrayLike, ""],
        key: PRNGKeyArray,
    ) -> tuple[Learners, dict[str, Array]]:
        critic_key, actor_key = jax.random.split(key)
        temperature = jnp.exp(learners.log_temperature.network.unpack())
        target = self._target(learners, batch, temperature, critic_key)
        critics, of_critics = learners.critics.update(
            lambda critics: blocks.critic_loss(critics, batch, target), lr, self.max_grad_norm
        )
        actor, of_actor = learners.actor.update(
            lambda actor: self._actor_loss(
                actor, critics.network.unpack(), batch.obs, temperature, actor_key
            ),
            lr,
            self.max_grad_norm,
        )
        # The loss `log α·(H − H̄)` lowers the temperature while the entropy is above its target.
        wanted = -batch.action[0].size if self.target_entropy is None else self.target_entropy
        log_temperature, _ = learners.log_temperature.update(
            lambda log_temperature: (log_temperature * (of_actor["entropy"] - wanted), {}), lr
        )
        target_critics = blocks.move_towards(learners.target_critics, critics.network, self.tau)
        metrics = {
            "temperature": temperature,
            **blocks.name_metrics(critic=of_critics, actor=of_actor),
        }
        return Learners(actor, critics, target_critics, log_temperature), metrics

    def _target(
        self,
        learners: Learners,
        batch: blocks.Transition,
        temperature: Float[ArrayLike, ""],
        key: PRNGKeyArray,
    ) -> Float[Array, " sample"]:
        """`r + γ·(min Q_target(s′, a′) − α·log π(a′|s′))`, with `a′` from the current actor."""
        action, log_prob = self._sample(learners.actor.network, batch.next_obs, key)
        values = blocks.critic_values(learners.target_critics.unpack(), batch.next_obs, action)
        next_value = jnp.minimum(*values) - temperature * log_prob
        terminal = batch.terminated if self.bootstrap_truncation else batch.ended
        return blocks.td_target(batch.reward * self.reward_scale, next_value, terminal, self.gamma)

    def _actor_loss(
        self,
        actor: Any,
        critics: Any,
        obs: PyTree[Array],
        temperature: Float[ArrayLike, ""],
        key: PRNGKeyArray,
    ) -> tuple[Float[Array, ""], dict[str, Array]]:
        """`mean(α·log π(a|s) − min Q(s, a))`, differentiated through the sampled `a`."""
        action, log_prob = self._sample(actor, obs, key)
        value = jnp.minimum(*blocks.critic_values(critics, obs, action))
        return jnp.mean(temperature * log_prob - value), {"entropy": -log_prob.mean()}

    def _sample(
        self, actor: Any, obs: PyTree[Array], key: PRNGKeyArray
    ) -> tuple[Float[Array, "sample ..."], Float[Array, " sample"]]:
        """An action in [-1, 1] for each observation, and its log-density."""

        def sample(obs: PyTree[Array], noise: Array) -> Any:
            distribution = actor(obs)
            raw = blocks.sample_with_noise(distribution, noise)
            # log(1 − tanh²), in a form that stays finite where tanh rounds to ±1.
            log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
            return jnp.tanh(raw), distribution.log_prob(raw) - log_slope.sum()

        count, first = len(jax.tree.leaves(obs)[0]), jax.tree.map(lambda leaf: leaf[0], obs)
        return jax.vmap(sample)(obs, blocks.draw_action_noise(actor(first), key, (count,)))
