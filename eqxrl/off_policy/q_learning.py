"""DQN's family: ε-greedy acting, and a target network that is synced at intervals."""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from eqxrl import blocks
from eqxrl.agent import Report
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.envs.spaces import Discrete
from eqxrl.off_policy.loop import VECTOR_STEPS, AbstractOffPolicyAgent, Moment
from eqxrl.policy import Policy
from eqxrl.settings import INT32_MAX, setting


class QState(NamedTuple):
    learner: blocks.Learner
    target_network: Network
    replay: blocks.Replay
    collector: blocks.Collector


class QPlan(NamedTuple):
    epsilon: Float[Array, "*step"]
    exploration: Float[Array, "*step env 2"]
    syncs: Int[Array, "*step"]


class AbstractQAgent(AbstractOffPolicyAgent[QState]):
    """An agent of DQN's family, with PureJaxRL's defaults. It supplies a network and a loss."""

    acts_in = (Discrete,)

    total_timesteps: int = 500_000
    num_envs: int = 10
    buffer_size: int = 10_000
    batch_size: int = 128
    learning_starts: int = 10_000
    training_interval: int = 10
    target_update_interval: int = setting(
        500, "Env steps between syncs of the target network.", above=0, at_most=INT32_MAX
    )
    tau: float = 1.0
    epsilon_start: float = 1.0
    epsilon_finish: float = 0.05
    epsilon_anneal_time: float = setting(250_000, "Env steps from first to last rate.", at_least=0)
    lr: float = 2.5e-4
    anneal_lr: bool = setting(
        False, "Scale the rate by 1 - updates / vector steps in all, which need not reach 0."
    )

    _key_order = ("plan", "env", "replay", "calls")

    @abc.abstractmethod
    def init_network(self, key: PRNGKeyArray) -> Network:
        """A module from one observation to a Q-value per action."""

    @abc.abstractmethod
    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of `network` on one batch, and its metrics."""

    def init(self, key: PRNGKeyArray) -> QState:
        network_key, env_key = jax.random.split(key)
        learner = self.init_learner(self.init_network(network_key))
        return QState(learner, learner.target_network(), *self.init_experience(env_key))

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> QPlan:
        exploration = blocks.draw_exploration(key, (clock.num_steps, self.num_envs))
        return QPlan(self._epsilon(clock), exploration, clock.events(self.target_update_interval))

    def act(self, state: QState, obs: PyTree[Array], now: Moment) -> Int[Array, " env"]:
        def choose(
            network: Network, obs: PyTree[Array], noise: Float[Array, "2"]
        ) -> Int[Array, ""]:
            return blocks.epsilon_greedy(network(obs), obs, now.plan.epsilon, noise)

        network, noise = state.learner.network, now.plan.exploration
        return blocks.apply(network, obs, noise, key=now.key, through=choose)

    def update(self, state: QState, batch: ReplayBatch, now: Moment) -> tuple[QState, Metrics]:
        learner, metrics = state.learner.update(
            lambda network: self.compute_loss(network, state.target_network, batch, now.key),
            now.lr,
            self.max_grad_norm,
        )
        return state._replace(learner=learner), metrics

    def sync(self, state: QState, plan: QPlan) -> QState:
        def move(_: Int[Array, ""], target_network: Network) -> Any:
            return blocks.move_towards(target_network, state.learner.network, self.tau), {}

        most = math.ceil(self.num_envs / self.target_update_interval)
        target_network, _ = blocks.repeat(plan.syncs, move, state.target_network, at_most=most)
        return state._replace(target_network=target_network)

    def step(
        self, state: QState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[QState, Report]:
        state, report = super().step(state, iteration, key)
        epsilon = self._epsilon(blocks.Clock(iteration, VECTOR_STEPS, self.num_envs))
        return state, Report(report.episodes, {**report.metrics, "epsilon": epsilon})

    def policy(self, state: QState) -> Policy:
        return self.make_policy(state, state.learner.network, self.epsilon_finish)

    def _epsilon(self, clock: blocks.Clock) -> Float[Array, " step"]:
        steps, duration = clock.env_steps(), self.epsilon_anneal_time
        annealed = jnp.where(steps < duration, steps / duration, 1.0)
        return self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start)

    def _annealed_rates(
        self, clock: blocks.Clock, most_updates: int
    ) -> Float[Array, "step update"]:
        skipped = self.learning_starts // self.training_interval
        earlier = jnp.maximum(clock.env_steps() // self.training_interval - skipped, 0)
        # PureJaxRL divides by the vector steps. With several updates in each, that turns negative.
        total_steps = self.iterations * self.steps_per_iteration
        horizon = total_steps / min(self.num_envs, self.training_interval)
        return self.lr * (1 - (earlier[:, None] + jnp.arange(most_updates)) / horizon)
