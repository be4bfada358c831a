"""The parallelised Q-network (Gallici et al. 2024), with its authors' settings for CartPole."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Discrete, InputError, Policy, Report, blocks, nn, setting


class Batch(NamedTuple):
    obs: PyTree[Array]
    action: Int[Array, "*sample"]
    target: Float[Array, "*sample"]
    invalid: Bool[ArrayLike, "..."] = False


class Sequences(NamedTuple):
    """With a memory, a row is all the steps of one env, and targets follow the network."""

    steps: blocks.Transition
    next_value: Float[Array, "*row"]
    """By the network that acted. It counts where the next row does not go on from this one."""


class PQNState(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector
    window: Sequences | None = None


class PQN(AbstractAgent[PQNState]):
    """PQN for discrete actions: Q(λ) on fresh rollouts, with no replay and no target network.

    A network maps one observation to a Q-value per action. Layer norm is what keeps it stable.
    A recurrent one also takes and gives a memory.
    """

    acts_in = (Discrete,)

    total_timesteps: int = 500_000
    num_envs: int = 32
    num_steps: int = 64
    update_epochs: int = 4
    num_minibatches: int = 16
    q_lambda: float = setting(0.95, "Decay of the return's trace.", at_least=0, at_most=1)
    epsilon_start: float = 1.0
    epsilon_finish: float = 0.2
    epsilon_anneal_fraction: float = setting(
        0.2, "The share of training from first to last rate.", at_least=0
    )
    reward_scale: float = setting(0.1, "What rewards are multiplied by in targets.", above=0)
    lr: float = 1e-4
    anneal_lr: bool = setting(
        True, "Decay the learning rate linearly over the run.", unless="lr_schedule"
    )
    lr_schedule: blocks.Schedule = None
    gamma: float = 0.99
    max_grad_norm: float = 10.0
    actor_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    bootstrap_truncation: bool = True
    norm: nn.Norm = setting("layer", "What comes before each activation; batch is batch renorm.")
    normalize_input: bool = setting(False, "Put a batch renorm before the first dense layer.")
    memory: nn.Memory | None = setting(None, "A recurrent layer as wide as the last hidden one.")
    memory_window: int = setting(
        0, "With a memory, steps from before each rollout that are replayed with it.", at_least=0
    )
    add_last_action: bool = setting(False, "Show the memory the last action.", needs="memory")
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [256,256], or [128] after conv.", above=0
    )
    activation: nn.Activation | None = setting(
        None, "The hidden layers' nonlinearity; null is relu."
    )
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["radam"] | Callable = setting("radam", "RAdam, or in Python a factory.")

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation", "norm", "normalize_input", "memory")
        blocks.rows_to_shuffle(self, recurrent=self.memory is not None)
        # Convolutions have a layer norm under `batch` too, so only `none` changes those.
        reaches_torso = self.norm == "none" and self.network != "mlp"
        if self.norm != "layer" and self.hidden_sizes == () and not reaches_torso:
            raise InputError(f"norm={self.norm}: would have no effect with hidden_sizes=[].")

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def implied_settings(self) -> dict[str, Any]:
        widths = (128,) if self.network == "conv" else (256, 256)
        usual = {
            "hidden_sizes": widths,
            "activation": "relu",
            "norm": None,
            "normalize_input": None,
        }
        recurrent = {"memory": None, "add_last_action": None} if self.memory else {}
        return nn.architecture(self, **usual, **recurrent)

    def init(self, key: PRNGKeyArray) -> PQNState:
        network_key, env_key = jax.random.split(key)
        default = nn.RecurrentQNetwork if self.memory else nn.LayerNormQNetwork
        network = nn.build_network(
            self.network, default, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.radam
        seen: Any = {"normalize_obs": self.normalize_obs, "frame_stack": self.frame_stack}
        learner = blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.radam)
        collector = blocks.Collector.init(self.env, env_key, self.num_envs, network=network, **seen)
        return PQNState(learner, collector, self._first_window(collector))

    def step(
        self, state: PQNState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[PQNState, Report]:
        explore_key, env_key, shuffle_key, loss_key = jax.random.split(key, 4)
        progress, duration = iteration / self.iterations, self.epsilon_anneal_fraction
        annealed = jnp.where(progress < duration, progress / duration, 1.0)
        epsilon = self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start)
        lr = blocks.learning_rate(self, progress)

        collector, (rollout, next_value), episodes = state.collector.roll_out(
            self.env,
            state.learner.network,
            lambda q_values, obs, noise: blocks.epsilon_greedy(q_values, obs, epsilon, noise),
            blocks.draw_exploration(explore_key, (self.num_steps, self.num_envs)),
            env_key,
            digest=lambda transitions: self._judge(state.learner.network, transitions),
            pieces=self.num_minibatches,  # so that judging takes no more memory than an update
        )
        if rollout.memory is None:
            targets, window = self._targets(rollout, next_value), None
            batch = blocks.flatten(Batch(rollout.obs, rollout.action, targets, rollout.invalid))
        else:
            batch, window = self._by_env(Sequences(rollout, next_value), state.window)

        def update(learner: blocks.Learner, inputs: tuple[Array, PRNGKeyArray]) -> Any:
            rows, key = inputs
            minibatch = blocks.take(batch, rows)
            return learner.update(
                lambda network: self.compute_loss(network, minibatch, key), lr, self.max_grad_norm
            )

        rows = blocks.rows_to_shuffle(self, recurrent=rollout.memory is not None)
        indices = blocks.minibatch_indices(
            shuffle_key, rows, self.num_minibatches, self.update_epochs
        )
        keys = jax.random.split(loss_key, len(indices))
        learner, metrics = blocks.scan(update, state.learner, (indices, keys))
        return PQNState(learner, collector, window), Report(
            episodes, {**metrics, "epsilon": epsilon}
        )

    def policy(self, state: PQNState) -> Policy:
        return Policy(
            state.learner.network,
            self.env.observation_space,
            self.env.action_space,
            normalizer=state.collector.normalizer,
            exploration=self.epsilon_finish,
            frame_stack=self.frame_stack,
        )

    def _judge(
        self, network: blocks.Network, batch: blocks.Transition
    ) -> tuple[blocks.Transition, Float[Array, " sample"]]:
        """Transitions, with `max Q(s′, ·)` by the network that acted in place of `next_obs`."""

        def next_value(network: blocks.Network, row: blocks.Transition) -> Float[Array, ""]:
            memory = row.memory
            if memory is not None:  # as it is before any reset
                _, memory = blocks.forward(network, row.obs, memory)
                memory = blocks.after_action(network, memory, row.action)
            return blocks.best_value(blocks.forward(network, row.next_obs, memory)[0], row.next_obs)

        return batch._replace(next_obs=None), blocks.apply(network, batch, through=next_value)

    def _first_window(self, collector: blocks.Collector) -> Sequences | None:
        """Invalid steps, each of which ends an episode, so that they teach nothing."""
        if not self.memory_window:
            return None
        if collector.memory is None:  # known only now, since your own network may have one
            raise InputError(
                f"memory_window={self.memory_window}: would have no effect with no memory."
            )
        blank, yes = collector.blank_transition(self.env), jnp.ones(self.num_envs, bool)
        blank = blank._replace(obs=collector.obs, next_obs=None, memory=collector.memory)
        row = Sequences(blank._replace(truncated=yes, invalid=yes), blank.reward)
        return jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.memory_window, 0), row)

    def _by_env(self, rollout: Sequences, window: Sequences | None) -> tuple[Sequences, Any]:
        """A row per env, with the memory at its start alone; and the next window."""
        if window is not None:
            rollout = jax.tree.map(lambda *parts: jnp.concatenate(parts), window, rollout)
            window = jax.tree.map(lambda leaf: leaf[-self.memory_window :], rollout)
        steps, next_value = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rollout)
        memory = jax.tree.map(lambda leaf: leaf[0], rollout.steps.memory)
        return Sequences(steps._replace(memory=memory), next_value), window

    def _replay(self, network: blocks.Network, row: Sequences) -> tuple[Array, Array]:
        """One env's Q-values, and their targets from those of the steps after."""

        def read(q_values: Array, obs: PyTree[Array], action: Array) -> tuple[Array, Array]:
            return blocks.value_of(q_values, action), blocks.best_value(q_values, obs)

        steps = row.steps
        inputs = (steps.obs, steps.memory, steps.ended, steps.action)
        q_value, best = blocks.unroll(network, read, *inputs, actions=steps.action)
        is_last = steps.ended.at[-1].set(True)
        next_value = jnp.where(is_last, row.next_value, jnp.roll(blocks.held_constant(best), -1))
        # This runs in every update, where a loop would cost a GPU more launches than all the rest.
        return q_value, self._targets(steps, next_value, unroll=jax.default_backend() != "cpu")

    def _targets(
        self,
        rollout: blocks.Transition,
        next_value: Float[Array, "step *env"],
        unroll: bool = False,
    ) -> Float[Array, "step *env"]:
        return blocks.lambda_returns(
            rollout.reward * self.reward_scale,
            next_value,
            terminal=rollout.terminated if self.bootstrap_truncation else rollout.ended,
            ended=rollout.ended,
            gamma=self.gamma,
            trace_lambda=self.q_lambda,
            invalid=rollout.invalid,
            unroll=unroll,
        )

    def compute_loss(
        self, network: blocks.Network, batch: Batch | Sequences, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], blocks.Metrics]:
        """`½·mean((Q(s, a) − G)²)` on a minibatch, and its metrics."""
        if isinstance(batch, Sequences):
            outputs, statistics = blocks.apply_in_training(
                network, batch, key=key, through=self._replay
            )
            (q_value, target), invalid = outputs, batch.steps.invalid
        else:
            q_values, statistics = blocks.apply_in_training(network, batch.obs, key=key)
            q_value = blocks.value_of(q_values, batch.action)
            target, invalid = batch.target, batch.invalid
        chex.assert_equal_shape([q_value, target])
        loss = 0.5 * blocks.valid_mean((q_value - target) ** 2, invalid)
        return loss, {"mean_q": blocks.valid_mean(q_value, invalid), **statistics}
