"""The loop of every agent that learns from replay: plan, act, store, sample, update, sync."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl import blocks, nn
from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks.returns import discounted_sums
from eqxrl.blocks.schedules import schedule_of
from eqxrl.blocks.transitions import PRIORITIES
from eqxrl.envs.spaces import Box
from eqxrl.errors import InputError
from eqxrl.nn.regularizers import with_dropout_rate
from eqxrl.policy import Policy
from eqxrl.settings import setting

State = TypeVar("State")

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves


class Moment(NamedTuple):
    """What `act` and `update` are told of the vector step that they are called in.

    Attributes:
        key: A key for this call alone.
        plan: This vector step's row of what the agent's `plan` gave.
        lr: The learning rate of this update.
        earlier_updates: How many updates this vector step has had before this one.
    """

    key: PRNGKeyArray
    plan: PyTree[Array]
    lr: Float[ArrayLike, ""] = 0.0
    earlier_updates: Int[ArrayLike, ""] = 0

    def every(
        self, period: int, update: Callable[[Any], tuple[Any, blocks.Metrics]], state: PyTree
    ) -> tuple[PyTree, blocks.Metrics]:
        """`update(state)` in one of every `period` updates. `plan` must give `updates_modulo`."""
        if period == 1:
            return update(state)
        is_due = jnp.int32((self.plan + self.earlier_updates + 1) % period == 0)
        return blocks.repeat(is_due, lambda _, state: update(state), state, at_most=1)


class VectorStep(NamedTuple):
    """What a vector step will do. A whole iteration is planned ahead, to keep the loop bare."""

    chance: PyTree
    replay: blocks.ReplayPlan
    done: Float[Array, "*step"]
    warming_up: Bool[Array, "*step"]
    annealed_lr: Float[Array, "*step update"]
    keys: Shaped[Array, "*step 2"]
    own: PyTree[Array]


class AbstractOffPolicyAgent(AbstractAgent[State]):
    """An agent that learns from replay. It supplies `init`, `act`, `update` and `policy`.

    Its state is a named tuple that has `replay` and `collector`, from `init_experience`, among
    its fields. Intervals count env steps, summed over envs. Continuous actions are in [-1, 1],
    which spans the env's bounds, and are taken at random until learning starts.
    """

    shortened_with_run = ("learning_starts",)

    total_timesteps: int = 100_000
    num_envs: int = 1
    buffer_size: int = 1_000_000
    batch_size: int = 256
    learning_starts: int = 1000
    training_interval: int = 1
    updates_per_step: int = setting(
        1, "Updates in a round; one is due every training_interval.", at_least=1, at_most=10_000
    )
    prioritized: bool = setting(False, "Replay transitions more often the larger their errors.")
    priority_exponent: float = setting(
        0.6, "The power of the error that a chance follows.", at_least=0, needs="prioritized"
    )
    importance_exponent: float = setting(
        0.4,
        "How far weights undo that at first; it rises to 1.",
        at_least=0,
        at_most=1,
        needs="prioritized",
    )
    n_step: int = setting(1, "Rewards in a target before it bootstraps.", at_least=1, at_most=1000)
    tau: float = 0.005
    lr: float = 3e-4
    anneal_lr: bool = setting(
        False, "Decay the learning rate linearly over the run.", unless="lr_schedule"
    )
    lr_schedule: blocks.Schedule = None
    gamma: float = 0.99
    reward_scale: float = setting(1.0, "What rewards are multiplied by in targets.", above=0)
    max_grad_norm: float = math.inf
    actor_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    # What an iteration's key is split for. A seed's results depend on the order.
    _key_order: ClassVar = ("replay", "env", "calls", "plan")

    def __check_init__(self) -> None:
        blocks.check_bounded(self.env)
        steps, interval = self.iterations * self.steps_per_iteration, self.training_interval
        if steps < (first_update := (self.learning_starts // interval + 1) * interval):
            raise InputError(
                f"total_timesteps={self.total_timesteps}: the run would end after {steps} steps "
                f"with no update. With learning_starts={self.learning_starts} and "
                f"training_interval={interval}, the first is at step {first_update}."
            )

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * VECTOR_STEPS

    def init_learner(self, network: PyTree) -> blocks.Learner:
        """A network, or a tuple of them, with this agent's optimiser."""
        optimizer = self.optimizer if callable(self.optimizer) else optax.adam
        return blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.adam)

    def init_experience(self, key: PRNGKeyArray) -> tuple[Any, blocks.Collector]:
        """An empty replay of the kind that the settings ask for, and envs at their starts."""
        seen: Any = {"normalize_obs": self.normalize_obs, "frame_stack": self.frame_stack}
        collector = blocks.Collector.init(self.env, key, self.num_envs, **seen)
        blank, space = collector.blank_transition(self.env), self.env.action_space
        depth = self.frame_stack * self.env.stacked_frames
        if depth > 1 or self.network in ("nature", "impala"):
            replay = blocks.FrameReplay.init(blank, self.buffer_size, depth, action_space=space)
        else:
            replay = blocks.Replay.init(blank, self.buffer_size, action_space=space)
        return blocks.PrioritizedReplay.init(replay) if self.prioritized else replay, collector

    def make_policy(
        self,
        state: Any,
        network: blocks.Network,
        exploration: Float[ArrayLike, ""] = 0.0,
        categorical: bool = False,
    ) -> Policy:
        """A policy in which `network` sees and acts as it does in training."""
        return Policy(
            network,
            self.env.observation_space,
            self.env.action_space,
            normalizer=state.collector.normalizer,
            exploration=exploration,
            squashed=isinstance(self.env.action_space, Box),
            frame_stack=self.frame_stack,
            categorical=categorical,
        )

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> PyTree[Array]:
        """Any schedules and noise that the agent needs in an iteration, a row per vector step."""
        return None

    def updates_modulo(self, clock: blocks.Clock, period: int) -> Int[Array, " step"]:
        """The updates before each vector step, modulo `period`, as if there were no warm-up."""
        return clock.count_modulo(self.training_interval, period) * self.updates_per_step % period

    def recent_returns(
        self, state: Any, iteration: Int[Array, ""], steps: int
    ) -> Float[Array, "step env"]:
        """The discounted, scaled return that followed each of the latest `steps` in replay."""
        clock = blocks.Clock(iteration, VECTOR_STEPS, self.num_envs)
        position = clock.steps_modulo(self.buffer_size // self.num_envs)[-1] * self.num_envs
        latest = state.replay.rewards_up_to(position, steps)
        terminal = latest.terminated if self.bootstrap_truncation else latest.ended
        discounts = jnp.where(terminal | latest.invalid, 0, self.gamma)
        returns = discounted_sums(latest.reward * self.reward_scale, discounts)
        # Where no episode has ended, these steps stand in for those that are still to come.
        unseen = discounts.prod(axis=0)
        return jax.lax.stop_gradient(returns / jnp.where(unseen < 1, 1 - unseen, 1))

    @abc.abstractmethod
    def act(self, state: State, obs: PyTree[Array], now: Moment) -> Shaped[Array, "env ..."]:
        """An exploring action for each env."""

    @abc.abstractmethod
    def update(
        self, state: State, batch: blocks.ReplayBatch, now: Moment
    ) -> tuple[State, blocks.Metrics]:
        """Learn from one batch. In this call the state's `replay` and `collector` are `None`."""

    def sync(self, state: State, plan: PyTree[Array]) -> State:
        """What is due after a vector step's updates, even if it had none."""
        return state

    def step(
        self, state: State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Report]:
        def vector_step(state: State, due: VectorStep) -> Any:
            state, episodes = self._collect(state, due)
            state, metrics = self._learn(state, due)
            return state, (episodes, metrics)

        # The state may come from a run with another rate, as it does in a population.
        if (rate := getattr(self, "dropout", None)) is not None:
            state = with_dropout_rate(state, rate)
        steps = self._plan(state, blocks.Clock(iteration, VECTOR_STEPS, self.num_envs), key)
        state, (episodes, metrics) = blocks.scan(vector_step, state, steps)
        return state, Report(episodes, metrics)

    def _plan(self, state: Any, clock: blocks.Clock, key: PRNGKeyArray) -> VectorStep:
        keys = dict(zip(self._key_order, jax.random.split(key, 4), strict=True))
        schedule = {"every": self.training_interval, "after": self.learning_starts}
        schedule |= {"times": self.updates_per_step, "compact": True}
        replay = state.replay.plan(clock, keys["replay"], self.batch_size, **schedule)
        return VectorStep(
            chance=state.collector.envs.draw_chance(self.env, keys["env"], VECTOR_STEPS),
            replay=replay,
            done=clock.env_steps() / float(self.iterations * self.steps_per_iteration),
            warming_up=clock.env_steps() < self.learning_starts,
            annealed_lr=self._annealed_rates(clock, most_updates=replay.indices.shape[1]),
            keys=jax.random.split(keys["calls"], (VECTOR_STEPS, 2)),
            own=self.plan(clock, keys["plan"]),
        )

    def _annealed_rates(
        self, clock: blocks.Clock, most_updates: int
    ) -> Float[Array, "step update"]:
        rate = blocks.learning_rate(self, clock.iteration / self.iterations)
        return jnp.full((VECTOR_STEPS, most_updates), rate)

    def _collect(self, state: Any, due: VectorStep) -> tuple[State, blocks.Episodes]:
        action = self.act(state, state.collector.obs, Moment(due.keys[0], due.own))
        if continuous := isinstance(self.env.action_space, Box):
            action = jnp.where(due.warming_up, blocks.uniform_like(action, due.keys[0]), action)
        collector, transition, episodes = state.collector.step(
            self.env, action, due.chance, squashed=continuous
        )
        replay = state.replay.add(transition, due.replay.position)
        return state._replace(replay=replay, collector=collector), episodes

    def _learn(self, state: Any, due: VectorStep) -> tuple[State, blocks.Metrics]:
        replay, slots, weights, errors = state.replay, due.replay.indices, None, None
        if self.prioritized:  # drawn and changed out here, since a branch would copy the priorities
            keys = blocks.spare_keys(due.keys[1], (len(slots),))
            slots, chances = jax.vmap(replay.draw)(slots, keys)
            exponent = self.importance_exponent + due.done * (1 - self.importance_exponent)
            weights = jax.vmap(blocks.importance_weights, (0, None))(chances, exponent)
            errors = jnp.full(slots.shape, jnp.nan, jnp.float32)

        def update(index: Int[Array, ""], carry: Any) -> tuple[Any, blocks.Metrics]:
            (learning, errors), weight = carry, None if weights is None else weights[index]
            lr = self.lr if schedule_of(self) == "constant" else due.annealed_lr[index]
            now = Moment(jax.random.fold_in(due.keys[1], index), due.own, lr, index)
            batch = self._batch_at(state, slots[index], due.replay.position)._replace(weight=weight)
            learning, metrics = self.update(learning, batch, now)
            if self.prioritized:
                errors = errors.at[index].set(self._take_priorities(metrics))
            return (learning, errors), metrics

        # A replay that passed through the branch on whether an update is due would be copied.
        carry = (state._replace(replay=None, collector=None), errors)
        (learning, errors), metrics = blocks.repeat(
            due.replay.updates, update, carry, at_most=len(slots)
        )
        if errors is not None:
            replay = replay.with_errors(slots.ravel(), errors.ravel(), self.priority_exponent)
        return self.sync(
            learning._replace(replay=replay, collector=state.collector), due.own
        ), metrics

    def _take_priorities(self, metrics: blocks.Metrics) -> Float[Array, " sample"]:
        if PRIORITIES not in metrics:
            raise InputError(
                f"prioritized=true: {type(self).__name__}'s loss must average with batch.mean, and "
                "add batch.priorities(errors) to its metrics."
            )
        return metrics.pop(PRIORITIES).astype(jnp.float32)

    def _batch_at(
        self, state: Any, slots: Int[Array, " sample"], position: Int[Array, ""]
    ) -> blocks.ReplayBatch:
        steps, discount = state.replay.take_n_steps(slots, position, self.n_step, self.gamma)
        # Replay holds raw observations, so that old ones follow the current statistics.
        steps = state.collector.normalize(steps)._replace(
            reward=steps.reward * self.reward_scale,
            terminated=steps.terminated if self.bootstrap_truncation else steps.ended,
        )
        return blocks.ReplayBatch(*steps, invalid=steps.invalid, discount=discount)
