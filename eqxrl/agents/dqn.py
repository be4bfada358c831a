"""Deep Q-learning (Mnih et al. 2015), with PureJaxRL's defaults."""

import logging
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Discrete, InputError, Policy, Report, blocks, nn, setting

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves
MOST_STEPS = 2**31 - 1


class DQNState(NamedTuple):
    learner: blocks.Learner
    target_network: Any
    replay: blocks.Replay
    envs: blocks.EnvBatch
    obs_normalizer: blocks.ObservationNormalizer


class Plan(NamedTuple):
    """What a vector step will do. A whole iteration is planned ahead, to keep the loop bare."""

    epsilon: Float[Array, "*step"]
    exploration: Float[Array, "*step env 2"]
    chance: PyTree
    position: Int[Array, "*step"]
    updates: Int[Array, "*step"]
    lr: Float[Array, "*step update"]
    indices: Int[Array, "*step update sample"]
    syncs: Int[Array, "*step"]


class DQN(AbstractAgent[DQNState]):
    """DQN for discrete actions. All intervals count env steps, summed over envs.

    A network maps one observation to a Q-value per action.
    """

    total_timesteps: int = 500_000
    num_envs: int = 10
    buffer_size: int = setting(10_000, "Transitions kept for replay.", above=0, at_most=MOST_STEPS)
    batch_size: int = setting(128, "Transitions in each update.", above=0, at_most=2**24)
    learning_starts: int = setting(
        10_000, "Env steps before the first update.", at_least=0, at_most=MOST_STEPS
    )
    training_interval: int = setting(10, "Env steps per update.", above=0, at_most=MOST_STEPS)
    target_update_interval: int = setting(
        500, "Env steps between syncs of the target network.", above=0, at_most=MOST_STEPS
    )
    tau: float = setting(1.0, "How far a sync moves the target network.", above=0, at_most=1)
    epsilon_start: float = setting(1.0, "First exploration rate.", at_least=0, at_most=1)
    epsilon_finish: float = setting(0.05, "Last exploration rate.", at_least=0, at_most=1)
    epsilon_anneal_time: float = setting(250_000, "Env steps from first to last rate.", at_least=0)
    lr: float = 2.5e-4
    anneal_lr: bool = False
    gamma: float = 0.99
    max_grad_norm: float = math.inf
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [120,84].", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        nn.check_factory(self.network, hidden_sizes=self.hidden_sizes, activation=self.activation)
        if not isinstance(self.env.action_space, Discrete):
            raise InputError(
                f"env={self.env.name}: DQN needs Discrete actions, not a "
                f"{type(self.env.action_space).__name__}. PPO can act there."
            )
        if self.buffer_size < self.num_envs:
            raise InputError(
                f"buffer_size={self.buffer_size}: must be at least num_envs={self.num_envs}."
            )
        if self.iterations * self.steps_per_iteration <= self.learning_starts:
            logging.getLogger("eqxrl").warning(
                f"total_timesteps={self.total_timesteps} ends before learning_starts="
                f"{self.learning_starts}: the network will not be trained."
            )

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * VECTOR_STEPS

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.architecture(self, hidden_sizes=(120, 84), activation="relu")

    def init(self, key: PRNGKeyArray) -> DQNState:
        network_key, env_key = jax.random.split(key)
        network = nn.build_network(
            self.network, nn.QNetwork, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.adam
        learner = blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.adam)
        envs = blocks.EnvBatch.reset(self.env, env_key, self.num_envs)
        normalizer = blocks.ObservationNormalizer(
            self.env.observation_space, enabled=self.normalize_obs
        )
        return DQNState(
            learner,
            jax.tree.map(jnp.copy, learner.network),  # donated buffers must not alias
            blocks.Replay.init(envs.blank_transition(self.env), self.buffer_size),
            envs,
            normalizer.update(envs.obs),
        )

    def step(
        self, state: DQNState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[DQNState, Report]:
        def vector_step(state: DQNState, plan: Plan) -> Any:
            state, episodes = self._act(state, plan)
            state, metrics = self._learn(state, plan)
            return state, (episodes, metrics)

        plan = self._plan(state, blocks.Clock(iteration, VECTOR_STEPS, self.num_envs), key)
        state, (episodes, metrics) = jax.lax.scan(vector_step, state, plan)
        return state, Report(episodes, {**metrics, "epsilon": plan.epsilon})

    def policy(self, state: DQNState) -> Policy:
        return Policy(
            state.learner.network,
            self.env.observation_space,
            self.env.action_space,
            normalizer=state.obs_normalizer,
            epsilon=self.epsilon_finish,
        )

    def _plan(self, state: DQNState, clock: blocks.Clock, key: PRNGKeyArray) -> Plan:
        explore_key, env_key, replay_key = jax.random.split(key, 3)
        steps, duration = clock.env_steps(), self.epsilon_anneal_time
        annealed = jnp.where(steps < duration, steps / duration, 1.0)
        most_updates = math.ceil(self.num_envs / self.training_interval)  # in one vector step
        return Plan(
            epsilon=self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start),
            exploration=blocks.draw_exploration(explore_key, (VECTOR_STEPS, self.num_envs)),
            chance=state.envs.draw_chance(self.env, env_key, VECTOR_STEPS),
            position=state.replay.positions(clock),
            updates=clock.events(self.training_interval, after=self.learning_starts),
            lr=self._learning_rates(steps, most_updates),
            indices=state.replay.draw_indices(clock, replay_key, (most_updates, self.batch_size)),
            syncs=clock.events(self.target_update_interval),
        )

    def _learning_rates(
        self, steps: Float[Array, " step"], most_updates: int
    ) -> Float[Array, "step update"]:
        if not self.anneal_lr:
            return jnp.full((len(steps), most_updates), self.lr)
        skipped = self.learning_starts // self.training_interval
        earlier = jnp.maximum(steps // self.training_interval - skipped, 0)
        # PureJaxRL divides by the vector steps. With several updates in each, that turns negative.
        total_steps = self.iterations * self.steps_per_iteration
        horizon = total_steps / min(self.num_envs, self.training_interval)
        return self.lr * (1 - (earlier[:, None] + jnp.arange(most_updates)) / horizon)

    def _act(self, state: DQNState, plan: Plan) -> tuple[DQNState, blocks.Episodes]:
        def choose(obs: PyTree[Array], noise: Float[Array, "2"]) -> Int[Array, ""]:
            return blocks.epsilon_greedy(state.learner.network(obs), obs, plan.epsilon, noise)

        action = jax.vmap(choose)(state.obs_normalizer(state.envs.obs), plan.exploration)
        action = blocks.to_env_action(self.env.action_space, action)
        envs, transition, episodes = state.envs.step(self.env, action, plan.chance)
        replay = state.replay.add(transition, plan.position)
        normalizer = state.obs_normalizer.update(envs.obs)
        return state._replace(replay=replay, envs=envs, obs_normalizer=normalizer), episodes

    def _learn(self, state: DQNState, plan: Plan) -> tuple[DQNState, dict[str, Array]]:
        """Loops of planned length stand in for `cond`: during warm-up they run zero times."""

        def update(index: Int[Array, ""], carry: Any) -> Any:
            learner, totals = carry
            batch = state.replay.take(plan.indices[index])
            # Replay holds raw observations, so that old ones follow the current statistics.
            obs, next_obs = map(state.obs_normalizer, (batch.obs, batch.next_obs))
            batch = batch._replace(obs=obs, next_obs=next_obs)
            learner, metrics = learner.update(
                lambda network: self._loss(network, state.target_network, batch),
                plan.lr[index],
                self.max_grad_norm,
            )
            return learner, jax.tree.map(jnp.add, totals, metrics)

        zeros = dict.fromkeys(["loss", "mean_q", "grad_norm"], jnp.float32(0))
        learner, totals = jax.lax.fori_loop(0, plan.updates, update, (state.learner, zeros))
        # With no update, 0/0 reports each metric as missing.
        metrics = {name: total / plan.updates for name, total in totals.items()}

        def sync(_: Int[Array, ""], target_network: Any) -> Any:
            return blocks.move_towards(target_network, learner.network, self.tau)

        target_network = jax.lax.fori_loop(0, plan.syncs, sync, state.target_network)
        return state._replace(learner=learner, target_network=target_network), metrics

    def _loss(
        self, network: Any, target_network: Any, batch: blocks.Transition
    ) -> tuple[Float[Array, ""], dict[str, Array]]:
        """`mean((Q(s, a) − r − γ·max Q_target(s′, ·))²)`, the maximum over legal actions."""

        def best_value(obs: PyTree[Array]) -> Float[Array, ""]:
            return blocks.best_value(target_network(obs), obs)

        terminal = batch.terminated if self.bootstrap_truncation else batch.ended
        next_value = jax.vmap(best_value)(batch.next_obs)
        target = blocks.td_target(batch.reward, next_value, terminal, self.gamma)

        q_value = blocks.value_of(jax.vmap(network)(batch.obs), batch.action)
        chex.assert_equal_shape([q_value, target])
        return jnp.mean((q_value - target) ** 2), {"mean_q": q_value.mean()}
