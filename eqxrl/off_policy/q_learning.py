"""DQN's family: ε-greedy acting, and a target network that is synced at intervals."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from eqxrl import blocks, nn
from eqxrl.agent import Report
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.blocks.noise import depends_on_key
from eqxrl.envs.spaces import Discrete
from eqxrl.errors import InputError
from eqxrl.off_policy.loop import VECTOR_STEPS, AbstractOffPolicyAgent, Moment
from eqxrl.policy import Policy
from eqxrl.settings import INT32_MAX, setting

_RATE: Any = {"at_least": 0, "at_most": 1, "unless": "noisy"}


class QState(NamedTuple):
    learner: blocks.Learner
    target_network: Any
    replay: blocks.Replay
    collector: blocks.Collector


class QPlan(NamedTuple):
    epsilon: Float[Array, "*step"]
    exploration: Float[Array, "*step env 2"]
    syncs: Int[Array, "*step"]


class AbstractQAgent(AbstractOffPolicyAgent[QState]):
    """An agent of DQN's family, with PureJaxRL's defaults. It supplies a network and a loss.

    Attributes:
        categorical: Where the network gives a row for each action, those are the logits of evenly
            spaced returns, and not quantiles.
    """

    acts_in = (Discrete,)
    shortened_with_run = ("learning_starts", "epsilon_anneal_time")
    categorical: ClassVar[bool] = False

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
    epsilon_start: float = setting(1.0, "First exploration rate.", **_RATE)
    epsilon_finish: float = setting(0.05, "Last exploration rate.", **_RATE)
    epsilon_anneal_time: float = setting(
        250_000,
        "Env steps from first to last rate. The default shrinks with a shorter run.",
        at_least=0,
        unless="noisy",
    )
    double: bool = setting(
        False, "Let the online network choose the next action to value.", unless="munchausen"
    )
    dueling: bool = setting(False, "Learn a state's value and its actions' advantages apart.")
    noisy: bool = setting(False, "Explore by noisy layers, in place of random actions.")
    lr: float = 2.5e-4
    anneal_lr: bool = setting(
        False,
        "Scale the rate by 1 - updates / vector steps in all, which need not reach 0.",
        unless="lr_schedule",
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [120,84].", above=0
    )
    activation: nn.Activation | None = setting(
        None, "The hidden layers' nonlinearity; null is relu."
    )

    _key_order = ("plan", "env", "replay", "calls")

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation", "dueling")

    @property
    def implied_settings(self) -> dict[str, Any]:
        usual = {"hidden_sizes": (120, 84), "activation": "relu", "dueling": False, "noisy": False}
        return nn.architecture(self, **usual)

    @property
    def shares_noise(self) -> bool:
        """Whether a batch gets one key, as the default noisy layers do, and not one per sample."""
        return self.noisy and not callable(self.network)

    @abc.abstractmethod
    def init_network(self, key: PRNGKeyArray) -> Network:
        """A module from one observation to a Q-value, or a row of numbers, per action."""

    @abc.abstractmethod
    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of `network` on one batch, and its metrics."""

    def predict(
        self, network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Any, Metrics]:
        """The network's outputs for `batch.obs` in training, and statistics for the metrics."""
        return blocks.apply_in_training(network, batch.obs, key=key, shared=self.shares_noise)

    def look_ahead(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Any, Int[Array, " sample"]]:
        """The target network's outputs for `batch.next_obs`, and the action to value there."""

        def best(output: Any, obs: PyTree[Array]) -> Int[Array, ""]:
            return blocks.greedy(blocks.action_scores(output, self.categorical), obs)

        (target_key, choice_key), obs = jax.random.split(key), batch.next_obs
        outputs = preferred = blocks.apply(
            target_network, obs, key=target_key, shared=self.shares_noise
        )
        if self.double:
            preferred = blocks.apply(network, obs, key=choice_key, shared=self.shares_noise)
        return outputs, jax.vmap(best)(preferred, obs)

    def init(self, key: PRNGKeyArray) -> QState:
        network_key, env_key = jax.random.split(key)
        learner = self.init_learner(self.init_network(network_key))
        replay, collector = self.init_experience(env_key)
        if self.noisy and callable(self.network):
            _check_noisy(learner.network, collector.obs)
        return QState(learner, learner.target_network(), replay, collector)

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> QPlan:
        exploration = blocks.draw_exploration(key, (clock.num_steps, self.num_envs))
        return QPlan(self._epsilon(clock), exploration, clock.events(self.target_update_interval))

    def act(self, state: QState, obs: PyTree[Array], now: Moment) -> Int[Array, " env"]:
        def choose(
            network: Network, obs: PyTree[Array], noise: Float[Array, "2"]
        ) -> Int[Array, ""]:
            scores = blocks.action_scores(network(obs), self.categorical)
            return blocks.epsilon_greedy(scores, obs, now.plan.epsilon, noise)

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
        epsilon = 0.0 if self.noisy else self.epsilon_finish
        return self.make_policy(state, state.learner.network, epsilon, self.categorical)

    def _epsilon(self, clock: blocks.Clock) -> Float[Array, " step"]:
        if self.noisy:
            return jnp.zeros(clock.num_steps, jnp.float32)
        steps, duration = clock.env_steps(), self.epsilon_anneal_time
        annealed = jnp.where(steps < duration, steps / duration, 1.0)
        return self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start)

    def _annealed_rates(
        self, clock: blocks.Clock, most_updates: int
    ) -> Float[Array, "step update"]:
        if self.lr_schedule:
            return super()._annealed_rates(clock, most_updates)
        skipped = self.learning_starts // self.training_interval
        earlier = jnp.maximum(clock.env_steps() // self.training_interval - skipped, 0)
        # PureJaxRL divides by the vector steps. With several updates in each, that turns negative.
        total_steps = self.iterations * self.steps_per_iteration
        horizon = total_steps / min(self.num_envs, self.training_interval)
        within = jnp.arange(most_updates) // self.updates_per_step
        return self.lr * (1 - (earlier[:, None] + within) / horizon)


def _check_noisy(network: Network, obs: PyTree[Array]) -> None:
    if not depends_on_key(lambda key: blocks.apply(network, obs, key=key)):
        raise InputError(
            "noisy=true: your network has no noise, so the agent would never explore. Give it "
            "layers such as eqxrl.nn.NoisyDense, or set noisy=False."
        )
