"""The loop of every agent that learns from replay: act, store, sample, update, sync."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer, PRNGKeyArray, PyTree, Shaped

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks import Metrics, ReplayBatch, Transition
from eqxrl.blocks.replay import PRIORITIES
from eqxrl.blocks.schedules import schedule_of
from eqxrl.envs.goals import check_goal_env
from eqxrl.envs.spaces import Box
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import setting

State = TypeVar("State")

VECTOR_STEPS = 50  # per iteration: enough to draw randomness in bulk, few enough for fine curves


class Moment(NamedTuple):
    """The key, learning rate and progress that `act`, `sample_batch` and `update` get as `now`.

    A vector step is one step of all the parallel envs.

    Attributes:
        key: A key for this call alone.
        plan: This vector step's row of the result of the agent's `plan`.
        lr: The learning rate of this update.
        earlier_updates: How many updates have already run in this vector step.
        progress: The fraction of the run's env steps that have been taken.
        updates_modulo: `updates_modulo(period)` is the number of updates before this vector step,
            modulo `period`.
    """

    key: PRNGKeyArray
    plan: PyTree[Array]
    lr: Float[ArrayLike, ""] = 0.0
    earlier_updates: Int[ArrayLike, ""] = 0
    progress: Float[ArrayLike, ""] = 0.0
    updates_modulo: Callable[[int], Any] = lambda period: 0

    def every(
        self, period: int, update: Callable[[Any], tuple[Any, Metrics]], state: PyTree
    ) -> tuple[PyTree, Metrics]:
        """`update(state)` in one of every `period` updates, and otherwise `state` as it is."""
        if period == 1:
            return update(state)
        is_due = (self.updates_modulo(period) + self.earlier_updates + 1) % period == 0
        return blocks.repeat(jnp.int32(is_due), lambda _, state: update(state), state, at_most=1)


class VectorStep(NamedTuple):
    """The schedules and randomness of one step of all the envs.

    They are computed for a whole iteration at once, which is faster than at each step.

    Attributes:
        number: Its place in the iteration.
        updates: How many updates follow it.
        indices: The uniform draws from replay for each of those.
        plan: Its row of what the agent's `plan` gave.
    """

    iteration: Int[Array, "*step"]
    number: Int[Array, "*step"]
    env_randomness: PyTree
    updates: Int[Array, "*step"]
    indices: Integer[Array, "*step update sample"]
    progress: Float[Array, "*step"]
    warming_up: Bool[Array, "*step"]
    learning_rates: Float[Array, "*step update"]
    keys: Shaped[Array, "*step 2"]
    plan: PyTree[Array]

    def for_acting(self) -> Moment:
        return Moment(self.keys[0], self.plan, progress=self.progress)


class AbstractOffPolicyAgent(AbstractAgent[State]):
    """The base class of agents with replay. Implement `init`, `act`, `update` and `policy`.

    The state is a named tuple whose fields include `replay` and `collector`, from
    `init_experience`. Intervals count env steps, summed over envs. Continuous actions are in
    [-1, 1], which is mapped to the env's bounds, and are random until learning starts.

    The methods `plan`, `store_transition`, `sample_batch` and `sync` are optional to override.
    """

    shortened_with_run = ("learning_starts",)

    total_timesteps: int = 100_000
    num_envs: int = 1
    buffer_size: int = 1_000_000
    batch_size: int = 256
    learning_starts: int = 1000
    training_interval: int = 1
    updates_per_step: int = setting(
        1, "Updates to run every training_interval env steps.", at_least=1, at_most=10_000
    )
    prioritized: bool = setting(
        False, "Use prioritised replay, which samples transitions with large errors more often."
    )
    priority_exponent: float = setting(
        0.6,
        "Prioritised replay's alpha: a transition's priority is its error to this power.",
        at_least=0,
        needs="prioritized",
    )
    importance_exponent: float = setting(
        0.4,
        "Prioritised replay's initial beta, the exponent of the importance weights. It rises to 1 "
        "over the run.",
        at_least=0,
        at_most=1,
        needs="prioritized",
    )
    n_step: int = setting(
        1,
        "Use n-step returns: how many rewards a target sums before it bootstraps.",
        at_least=1,
        at_most=1000,
    )
    hindsight: bool = setting(
        False,
        "Use hindsight experience replay (HER), which relabels transitions with goals that were "
        "reached.",
    )
    demonstrations: blocks.DemonstrationsLike | None = setting(
        None,
        "Recorded transitions to mix into each batch: a Minari dataset's id or, in Python, a dict "
        "of arrays.",
    )
    demonstration_share: float = setting(
        0.5,
        "Fraction of each batch that comes from the demonstrations.",
        at_least=0,
        at_most=1,
        needs="demonstrations",
    )
    tau: float = 0.005
    lr: float = 3e-4
    anneal_lr: bool = False
    lr_schedule: blocks.Schedule = None
    gamma: float = 0.99
    reward_scale: float = setting(
        1.0, "Multiply rewards by this for learning. Logged returns are not scaled.", above=0
    )
    max_grad_norm: float = math.inf
    actor_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    scale_images: bool = False
    normalize_reward: bool = False
    bootstrap_truncation: bool = True
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    # What an iteration's key is split for. A seed's results depend on the order.
    key_order: ClassVar = ("replay", "env", "calls", "plan")

    def __check_init__(self) -> None:
        blocks.check_bounded(self.env)
        if self.hindsight:
            check_goal_env(self.env)
        steps = self.iterations * self.steps_per_iteration * blocks.device_count()
        interval = self.training_interval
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
        """An empty replay of the kind that the settings ask for, and envs that were just reset."""
        collector = blocks.Collector.init(
            self.env,
            key,
            self.num_envs,
            normalize_obs=self.normalize_obs,
            scale_images=self.scale_images,
            normalize_reward=self.normalize_reward,
            frame_stack=self.frame_stack,
        )
        example, space = self.example_transition(collector), self.env.action_space
        depth = self.frame_stack * self.env.stacked_frames
        if depth > 1 or self.network in ("nature", "impala"):
            replay = blocks.FrameReplay.init(example, self.buffer_size, depth, action_space=space)
        else:
            replay = blocks.Replay.init(example, self.buffer_size, action_space=space)
        if self.prioritized:
            replay = blocks.PrioritizedReplay.init(replay)
        if self.hindsight:
            replay = blocks.HindsightReplay.init(replay)
        return replay, collector

    def example_transition(self, collector: blocks.Collector) -> Transition:
        """The shapes and dtypes of what is stored. Override this to make room for `extras`."""
        return collector.blank_transition(self.env)

    def step(
        self, state: Any, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Report]:
        state = state._replace(replay=state.replay.for_iteration(iteration))
        steps = self.plan_iteration(state, iteration, key)
        state, (episodes, metrics) = blocks.scan(self.vector_step, state, steps)
        return state, Report(episodes, metrics)

    def vector_step(self, state: Any, due: VectorStep) -> tuple[State, tuple[Any, Metrics]]:
        """One step of every env, and the learning that is due after it."""
        # Act.
        action = self.act(state, state.collector.obs, due.for_acting())
        if is_continuous := isinstance(self.env.action_space, Box):
            action = jnp.where(due.warming_up, blocks.uniform_like(action, due.keys[0]), action)
        collector, transition, episodes = state.collector.step(
            self.env, action, due.env_randomness, squashed=is_continuous
        )
        # Store.
        state = self.store_transition(state._replace(collector=collector), transition)
        # Sample and update.
        state, metrics = self.run_updates(state, due)
        # Sync.
        return self.sync(state, due.plan), (episodes, metrics)

    @abc.abstractmethod
    def act(self, state: State, obs: PyTree[Array], now: Moment) -> Shaped[Array, "env ..."]:
        """An exploring action for each env."""

    def store_transition(self, state: Any, transition: Transition) -> State:
        """Add one step of all the envs to replay, with raw observations and rewards.

        Override this to change what is stored, and add exactly one vector step. Mark a transition
        `invalid` to keep it from being sampled. To store more, put arrays into its `extras` and
        override `example_transition` to match. The loss finds them in `batch.extras`.
        """
        collector = state.collector.track_rewards(transition, self.gamma)
        return state._replace(replay=state.replay.add(transition), collector=collector)

    def sample_batch(
        self, state: Any, indices: Integer[Array, " sample"], now: Moment
    ) -> ReplayBatch:
        """The batch for one update, with normalised observations and scaled rewards.

        Override this to sample in another way. `indices` are uniform draws of the buffer's slots.
        Prioritised replay replaces them with its own, so to choose the slots there, call
        `replay.read(replay.usable(slots), n_step, gamma)`.
        """
        exponent = self.importance_exponent + now.progress * (1 - self.importance_exponent)
        batch = state.replay.sample(
            now.key,
            len(indices),
            n_step=self.n_step,
            gamma=self.gamma,
            importance_exponent=exponent,
            indices=indices,
        )
        span = {"gamma": self.gamma, "n_step": self.n_step}
        if self.hindsight:
            key, _ = blocks.spare_keys(now.key, (2,))
            batch = state.replay.relabel(batch, self.env, key, **span)
        if self.demonstrations is not None:
            _, key = blocks.spare_keys(now.key, (2,))
            demonstrated = self.demonstrations.sample(
                self.env, key, len(indices), frame_stack=self.frame_stack, **span
            )
            batch = blocks.with_demonstrations(batch, demonstrated, self.demonstration_share)
        # Replay holds raw observations and rewards, so that old ones follow the current statistics.
        return state.collector.normalize(batch)._replace(
            reward=state.collector.normalize_rewards(batch.reward) * self.reward_scale,
            terminated=batch.terminated if self.bootstrap_truncation else batch.ended,
        )

    @abc.abstractmethod
    def update(self, state: State, batch: ReplayBatch, now: Moment) -> tuple[State, Metrics]:
        """Learn from one batch. In this call the state's `replay` and `collector` are `None`."""

    def sync(self, state: State, plan: PyTree[Array]) -> State:
        """Runs after every vector step, even one with no update. Update target networks here."""
        return state

    def run_updates(self, state: Any, due: VectorStep) -> tuple[State, Metrics]:
        """Sample a batch and update on it, as often as is due. Then update the priorities."""
        experience = {"replay": state.replay, "collector": state.collector}
        most_updates = len(due.indices)
        sample_keys = blocks.spare_keys(due.keys[1], (most_updates,))

        def updates_modulo(period: int) -> Int[Array, ""]:
            return self.updates_modulo(self.clock(due.iteration), period)[due.number]

        def sample_and_update(index: Int[Array, ""], carry: Any) -> tuple[Any, Metrics]:
            state, slots, errors = carry
            lr = self.lr if schedule_of(self) == "constant" else due.learning_rates[index]
            key = jax.random.fold_in(due.keys[1], index)
            now = Moment(key, due.plan, lr, index, due.progress, updates_modulo)
            batch = self.sample_batch(
                state._replace(**experience),
                due.indices[index],
                now._replace(key=sample_keys[index]),
            )
            state, metrics = self.update(state, batch, now)
            if self.prioritized:
                if jnp.shape(batch.slots) != slots.shape[1:]:
                    raise InputError(
                        "prioritized=true: sample_batch must return batch_size samples, each with "
                        "its place in batch.slots."
                    )
                slots = slots.at[index].set(batch.slots)
                errors = errors.at[index].set(self._pop_errors(metrics))
            return (state, slots, errors), metrics

        slots = errors = None
        if self.prioritized:
            slots = jnp.zeros(due.indices.shape, jnp.int32)
            errors = jnp.full(due.indices.shape, jnp.nan, jnp.float32)
        # A replay that passed through the branch on whether an update is due would be copied.
        carry = (state._replace(replay=None, collector=None), slots, errors)
        (state, slots, errors), metrics = blocks.repeat(
            due.updates, sample_and_update, carry, at_most=most_updates
        )
        state = state._replace(**experience)
        if slots is not None and errors is not None:
            replay = state.replay.update_priorities(
                slots.ravel(), errors.ravel(), self.priority_exponent
            )
            state = state._replace(replay=replay)
        return state, metrics

    def _pop_errors(self, metrics: Metrics) -> Float[Array, " sample"]:
        if PRIORITIES not in metrics:
            raise InputError(
                f"prioritized=true: {type(self).__name__}'s loss must average with batch.mean, and "
                "add batch.priorities(errors) to its metrics."
            )
        return metrics.pop(PRIORITIES).astype(jnp.float32)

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

    def clock(self, iteration: Int[Array, ""]) -> blocks.Clock:
        """The time at each vector step of an iteration."""
        return blocks.Clock(iteration, VECTOR_STEPS, self.num_envs)

    def plan(self, clock: blocks.Clock, key: PRNGKeyArray) -> PyTree[Array]:
        """Schedules and noise for a whole iteration, with a row per vector step.

        Drawing them at once is faster than at each step. `act` gets its row as `now.plan`.
        """
        return None

    def plan_iteration(
        self, state: Any, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> VectorStep:
        """A row for each vector step of an iteration."""
        clock = self.clock(iteration)
        keys = dict(zip(self.key_order, jax.random.split(key, 4), strict=True))
        most_updates = clock.most_events(self.training_interval) * self.updates_per_step
        rounds = clock.events(self.training_interval, after=self.learning_starts)
        return VectorStep(
            iteration=jnp.full(VECTOR_STEPS, iteration),
            number=jnp.arange(VECTOR_STEPS, dtype=jnp.int32),
            env_randomness=state.collector.envs.draw_randomness(
                self.env, keys["env"], VECTOR_STEPS
            ),
            updates=rounds * self.updates_per_step,
            indices=state.replay.draw_ahead(
                keys["replay"], VECTOR_STEPS, (most_updates, self.batch_size)
            ),
            progress=clock.env_steps() / float(self.iterations * clock.iteration_steps),
            warming_up=clock.env_steps() < self.learning_starts,
            learning_rates=self.learning_rates(clock, most_updates),
            keys=jax.random.split(keys["calls"], (VECTOR_STEPS, 2)),
            plan=self.plan(clock, keys["plan"]),
        )

    def learning_rates(self, clock: blocks.Clock, most_updates: int) -> Float[Array, "step update"]:
        """The scheduled rate of each update that an iteration may have."""
        rate = blocks.learning_rate(self, clock.iteration / self.iterations)
        return jnp.full((VECTOR_STEPS, most_updates), rate)

    def updates_modulo(self, clock: blocks.Clock, period: int) -> Int[Array, " step"]:
        """The updates before each vector step, modulo `period`, as if there were no warm-up."""
        return clock.count_modulo(self.training_interval, period) * self.updates_per_step % period
