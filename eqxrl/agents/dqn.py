"""Deep Q-learning (Mnih et al. 2015), with PureJaxRL's defaults."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Discrete, Policy, Report, blocks, nn, setting

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves


class DQNState(NamedTuple):
    learner: blocks.Learner
    target_network: Any
    replay: blocks.Replay
    collector: blocks.Collector


class Plan(NamedTuple):
    """What a vector step will do. A whole iteration is planned ahead, to keep the loop bare."""

    epsilon: Float[Array, "*step"]
    exploration: Float[Array, "*step env 2"]
    chance: PyTree
    replay: blocks.ReplayPlan
    annealed_lr: Float[Array, "*step update"]
    syncs: Int[Array, "*step"]


class DQN(AbstractAgent[DQNState]):
    """DQN for discrete actions. All intervals count env steps, summed over envs.

    A network maps one observation to a Q-value per action.
    """

    acts_in = (Discrete,)

    total_timesteps: int = 500_000
    num_envs: int = 10
    buffer_size: int = 10_000
    batch_size: int = 128
    learning_starts: int = 10_000
    training_interval: int = 10
    target_update_interval: int = setting(
        500, "Env steps between syncs of the target network.", above=0, at_most=2**31 - 1
    )
    tau: float = 1.0
    epsilon_start: float = 1.0
    epsilon_finish: float = 0.05
    epsilon_anneal_time: float = setting(250_000, "Env steps from first to last rate.", at_least=0)
    double: bool = setting(False, "Let the online network choose the next action to value.")
    dueling: bool = setting(False, "Learn a state's value and its actions' advantages apart.")
    n_step: int = setting(1, "Rewards in a target before it bootstraps.", at_least=1, at_most=1000)
    lr: float = 2.5e-4
    anneal_lr: bool = setting(
        False, "Scale the rate by 1 - updates / vector steps in all, which need not reach 0."
    )
    gamma: float = 0.99
    reward_scale: float = setting(1.0, "What rewards are multiplied by in targets.", above=0)
    max_grad_norm: float = math.inf
    actor_obs: nn.Entries = None
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [120,84].", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation", "dueling")

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * VECTOR_STEPS

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.architecture(self, hidden_sizes=(120, 84), activation="relu", dueling=False)

    def init(self, key: PRNGKeyArray) -> DQNState:
        network_key, env_key = jax.random.split(key)
        network = nn.build_network(
            self.network, nn.QNetwork, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.adam
        learner = blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.adam)
        collector = blocks.Collector.init(
            self.env, env_key, self.num_envs, normalize_obs=self.normalize_obs
        )
        blank = collector.envs.blank_transition(self.env)
        replay = blocks.Replay.init(blank, self.buffer_size, action_space=self.env.action_space)
        return DQNState(learner, learner.target_network(), replay, collector)

    def step(
        self, state: DQNState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[DQNState, Report]:
        def vector_step(state: DQNState, plan: Plan) -> Any:
            state, episodes = self._act(state, plan)
            state, metrics = self._learn(state, plan)
            return state, (episodes, metrics)

        plan = self._plan(state, blocks.Clock(iteration, VECTOR_STEPS, self.num_envs), key)
        state, (episodes, metrics) = blocks.scan(vector_step, state, plan)
        return state, Report(episodes, {**metrics, "epsilon": plan.epsilon})

    def policy(self, state: DQNState) -> Policy:
        return Policy(
            state.learner.network,
            self.env.observation_space,
            self.env.action_space,
            normalizer=state.collector.normalizer,
            exploration=self.epsilon_finish,
        )

    def _plan(self, state: DQNState, clock: blocks.Clock, key: PRNGKeyArray) -> Plan:
        explore_key, env_key, replay_key = jax.random.split(key, 3)
        steps, duration = clock.env_steps(), self.epsilon_anneal_time
        annealed = jnp.where(steps < duration, steps / duration, 1.0)
        schedule = {"every": self.training_interval, "after": self.learning_starts}
        replay = state.replay.plan(clock, replay_key, self.batch_size, **schedule, compact=True)
        return Plan(
            epsilon=self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start),
            exploration=blocks.draw_exploration(explore_key, (VECTOR_STEPS, self.num_envs)),
            chance=state.collector.envs.draw_chance(self.env, env_key, VECTOR_STEPS),
            replay=replay,
            annealed_lr=self._annealed_rates(steps, most_updates=replay.indices.shape[1]),
            syncs=clock.events(self.target_update_interval),
        )

    def _annealed_rates(
        self, steps: Float[Array, " step"], most_updates: int
    ) -> Float[Array, "step update"]:
        skipped = self.learning_starts // self.training_interval
        earlier = jnp.maximum(steps // self.training_interval - skipped, 0)
        # PureJaxRL divides by the vector steps. With several updates in each, that turns negative.
        total_steps = self.iterations * self.steps_per_iteration
        horizon = total_steps / min(self.num_envs, self.training_interval)
        return self.lr * (1 - (earlier[:, None] + jnp.arange(most_updates)) / horizon)

    def _act(self, state: DQNState, plan: Plan) -> tuple[DQNState, blocks.Episodes]:
        def choose(obs: PyTree[Array], noise: Float[Array, "2"]) -> Int[Array, ""]:
            return blocks.epsilon_greedy(state.learner.network(obs), obs, plan.epsilon, noise)

        action = jax.vmap(choose)(state.collector.obs, plan.exploration)
        collector, transition, episodes = state.collector.step(self.env, action, plan.chance)
        replay = state.replay.add(transition, plan.replay.position)
        return state._replace(replay=replay, collector=collector), episodes

    def _learn(self, state: DQNState, plan: Plan) -> tuple[DQNState, dict[str, Array]]:
        def update(index: Int[Array, ""], learner: blocks.Learner) -> Any:
            batch, discount = state.replay.take_n_steps(
                plan.replay.indices[index], plan.replay.position, self.n_step, self.gamma
            )
            # Replay holds raw observations, so that old ones follow the current statistics.
            batch = state.collector.normalize(
                batch._replace(reward=batch.reward * self.reward_scale)
            )
            return learner.update(
                lambda network: self._loss(network, state.target_network, batch, discount),
                plan.annealed_lr[index] if self.anneal_lr else self.lr,
                self.max_grad_norm,
            )

        learner, metrics = blocks.repeat(
            plan.replay.updates, update, state.learner, at_most=len(plan.replay.indices)
        )

        def sync(_: Int[Array, ""], target_network: Any) -> Any:
            return blocks.move_towards(target_network, learner.network, self.tau), {}

        most = math.ceil(self.num_envs / self.target_update_interval)
        target_network, _ = blocks.repeat(plan.syncs, sync, state.target_network, at_most=most)
        return state._replace(learner=learner, target_network=target_network), metrics

    def _loss(
        self,
        network: Any,
        target_network: Any,
        batch: blocks.Transition,
        discount: Float[ArrayLike, "..."],
    ) -> tuple[Float[Array, ""], dict[str, Array]]:
        """`mean((Q(s, a) − r − γⁿ·Q_target(s′, a′))²)`, where `a′` is the best legal action."""

        def next_value(obs: PyTree[Array]) -> Float[Array, ""]:
            if self.double:
                return blocks.value_of(target_network(obs), blocks.greedy(network(obs), obs))
            return blocks.best_value(target_network(obs), obs)

        terminal = batch.terminated if self.bootstrap_truncation else batch.ended
        next_values = jax.vmap(next_value)(batch.next_obs)
        target = blocks.td_target(batch.reward, next_values, terminal, discount)

        q_value = blocks.value_of(jax.vmap(network)(batch.obs), batch.action)
        chex.assert_equal_shape([q_value, target])
        return jnp.mean((q_value - target) ** 2), {"mean_q": q_value.mean()}
