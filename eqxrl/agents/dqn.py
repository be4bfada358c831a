"""Deep Q-learning (Mnih et al. 2015), with PureJaxRL's defaults.

`AbstractQAgent` is the algorithm, which C51, QR-DQN, IQN and Rainbow share. `DQN` adds its loss.
"""

import abc
from typing import Any, ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agent import Report
from eqxrl.agents.off_policy import AbstractOffPolicyAgent, Moment, VectorStep
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.envs.spaces import Discrete
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import INT32_MAX, setting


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
    """The base class of DQN and its variants. A subclass implements `compute_loss`.

    It provides ε-greedy acting, a target network and PureJaxRL's defaults. The network maps one
    observation to a Q-value, or a row of numbers, per action.

    Attributes:
        categorical: Whether such a row holds the logits of evenly spaced returns, as in C51,
            rather than quantiles.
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
        500, "Env steps between updates of the target network.", above=0, at_most=INT32_MAX
    )
    tau: float = 1.0
    epsilon_start: float = setting(
        1.0,
        "Probability of a random action at the start of training.",
        at_least=0,
        at_most=1,
        unless="noisy",
    )
    epsilon_finish: float = setting(
        0.05,
        "Probability of a random action once epsilon has finished decaying.",
        at_least=0,
        at_most=1,
        unless="noisy",
    )
    epsilon_anneal_time: float = setting(
        250_000,
        "Env steps over which epsilon falls from epsilon_start to epsilon_finish. If unset, it "
        "shrinks in proportion when you lower total_timesteps.",
        at_least=0,
        unless="noisy",
    )
    double: bool = setting(
        False,
        "Double DQN: the online network chooses the next action, and the target network values it.",
    )
    dueling: bool = setting(
        False, "Dueling DQN: learn the state's value and the actions' advantages separately."
    )
    noisy: bool = setting(False, "Explore with noisy layers (NoisyNet) instead of random actions.")
    lr: float = 2.5e-4
    anneal_lr: bool = setting(
        False,
        "Decay the learning rate with each update, as PureJaxRL's DQN does. It may end above 0; "
        "use lr_schedule=linear to decay to 0.",
        unless="lr_schedule",
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [120,84].", above=0
    )
    activation: nn.Activation | None = setting(
        None, "Activation function of the hidden layers; null is relu."
    )

    key_order = ("plan", "env", "replay", "calls")

    @property
    def network_spec(self) -> nn.Spec:
        usual = {"hidden_sizes": (120, 84), "activation": "relu"}
        return nn.Spec(nn.QNetwork, usual, settings=("dueling",), always_applied=("noisy",))

    @property
    def shares_noise(self) -> bool:
        """Whether a batch gets one key, as the default noisy layers do, and not one per sample."""
        return self.noisy and not callable(self.network)

    def init(self, key: PRNGKeyArray) -> QState:
        network_key, env_key = jax.random.split(key)
        learner = self.init_learner(self.init_network(network_key))
        replay, collector = self.init_experience(env_key)
        if self.noisy and callable(self.network):
            _check_noisy(learner.network, collector.obs)
        return QState(learner, learner.target_network(), replay, collector)

    def vector_step(self, state: QState, due: VectorStep) -> tuple[QState, tuple[Any, Metrics]]:
        # Act ε-greedily in every env.
        action = self.act(state, state.collector.obs, due.for_acting())
        collector, transition, episodes = state.collector.step(self.env, action, due.env_randomness)

        # Store the transitions, by `replay.add`. This stage and the next are in off_policy.py.
        state = self.store_transition(state._replace(collector=collector), transition)

        # Sample a batch by `replay.sample` and `update` on it, once for every training_interval.
        state, metrics = self.run_updates(state, due)

        # Sync the target network, once for every target_update_interval.
        state = self.sync(state, due.plan)
        return state, (episodes, metrics)

    def act(self, state: QState, obs: PyTree[Array], now: Moment) -> Int[Array, " env"]:
        def choose(
            network: Network, obs: PyTree[Array], noise: Float[Array, "2"]
        ) -> Int[Array, ""]:
            q_values = blocks.action_scores(network(obs), self.categorical)
            return blocks.epsilon_greedy(q_values, obs, now.plan.epsilon, noise)

        network, noise = state.learner.network, now.plan.exploration
        return blocks.apply(network, obs, noise, key=now.key, through=choose)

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

        most = self.clock(jnp.int32(0)).most_events(self.target_update_interval)
        target_network, _ = blocks.repeat(plan.syncs, move, state.target_network, at_most=most)
        return state._replace(target_network=target_network)

    def policy(self, state: QState) -> Policy:
        epsilon = 0.0 if self.noisy else self.epsilon_finish
        return self.make_policy(state, state.learner.network, epsilon, self.categorical)

    def step(
        self, state: QState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[QState, Report]:
        state, report = super().step(state, iteration, key)
        epsilon = self.exploration_rates(self.clock(iteration))
        return state, Report(report.episodes, {**report.metrics, "epsilon": epsilon})

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> QPlan:
        return QPlan(
            epsilon=self.exploration_rates(clock),
            exploration=blocks.draw_exploration(key, (clock.num_steps, self.num_envs)),
            syncs=clock.events(self.target_update_interval),
        )

    def exploration_rates(self, clock: blocks.Clock) -> Float[Array, " step"]:
        """ε at each vector step: a straight line from its start to its finish."""
        if self.noisy:
            return jnp.zeros(clock.num_steps, jnp.float32)
        steps, duration = clock.env_steps(), self.epsilon_anneal_time
        annealed = jnp.where(steps < duration, steps / duration, 1.0)
        return self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start)

    def learning_rates(self, clock: blocks.Clock, most_updates: int) -> Float[Array, "step update"]:
        """With `anneal_lr`, the rate falls with each update, as in PureJaxRL."""
        if self.lr_schedule:
            return super().learning_rates(clock, most_updates)
        skipped = self.learning_starts // self.training_interval
        earlier = jnp.maximum(clock.env_steps() // self.training_interval - skipped, 0)
        # PureJaxRL divides by the vector steps. With several updates in each, that turns negative.
        run_steps = self.iterations * clock.iteration_steps
        horizon = run_steps / min(clock.total_envs, self.training_interval)
        within = jnp.arange(most_updates) // self.updates_per_step
        return self.lr * (1 - (earlier[:, None] + within) / horizon)


class DQN(AbstractQAgent):
    """DQN for discrete actions. All intervals count env steps, summed over envs.

    ```python
    agent = eqxrl.DQN("CartPole-v1", total_timesteps=100_000, double=True, n_step=3)
    policy = eqxrl.train(agent, jax.random.key(0)).policy
    ```

    A network maps one observation to a Q-value per action.
    """

    loss: Literal["squared", "huber"] = setting("squared", "The loss on the TD error.")
    double: bool = setting(
        False,
        "Double DQN: the online network chooses the next action, and the target network values it.",
        unless="munchausen",
    )
    munchausen: bool = setting(
        False, "Munchausen DQN: add the action's scaled log-probability to the reward in targets."
    )
    munchausen_alpha: float = setting(
        0.9,
        "Weight of Munchausen DQN's log-probability bonus.",
        at_least=0,
        at_most=1,
        needs="munchausen",
    )
    munchausen_tau: float = setting(
        0.03, "Temperature of Munchausen DQN's softmax policy.", above=0, needs="munchausen"
    )

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean((Q(s, a) − r − γⁿ·Q_target(s′, a′))²)`, where `a′` is the best legal action."""
        next_q_values, next_action = self.look_ahead(network, target_network, batch, key)
        if self.munchausen:
            q_values = blocks.apply(target_network, batch.obs)
            weights = (self.munchausen_alpha, self.munchausen_tau)
            target = munchausen_target(q_values, next_q_values, batch, *weights)
        elif self.double:
            target = batch.target(blocks.value_of(next_q_values, next_action))
        else:
            target = batch.target(jax.vmap(blocks.best_value)(next_q_values, batch.next_obs))

        q_values, statistics = self.predict(network, batch, key)
        q_value = blocks.value_of(q_values, batch.action)
        chex.assert_equal_shape([q_value, target])
        error = q_value - target
        loss = batch.mean(optax.huber_loss(error) if self.loss == "huber" else error**2)
        return loss, {"mean_q": q_value.mean(), **batch.priorities(error), **statistics}


def munchausen_target(
    q_values: Float[Array, "sample action"],
    next_q_values: Float[Array, "sample action"],
    batch: ReplayBatch,
    alpha: Float[ArrayLike, ""],
    tau: Float[ArrayLike, ""],
) -> Float[Array, " sample"]:
    """`r + α·clip(Q(s, a) − V(s), −1, 0) + γ·V(s′)`, with `V = τ·logsumexp(Q/τ)`.

    That is over legal actions, and each `Q` is the target network's (Vieillard et al. 2020).
    """

    def soft_value(q_values: Float[Array, " action"], obs: PyTree[Array]) -> Float[Array, ""]:
        return jax.nn.logsumexp(blocks.mask_values(q_values / tau, obs)) * tau

    gap = blocks.value_of(q_values, batch.action) - jax.vmap(soft_value)(q_values, batch.obs)
    next_value = jax.vmap(soft_value)(next_q_values, batch.next_obs)
    return batch.target(next_value) + jnp.clip(gap, -1, 0) * alpha


def _check_noisy(network: Network, obs: PyTree[Array]) -> None:
    if not blocks.depends_on_key(lambda key: blocks.apply(network, obs, key=key)):
        raise InputError(
            "noisy=true: your network has no noise, so the agent would never explore. Give it "
            "layers such as eqxrl.nn.NoisyDense, or set noisy=False."
        )
