"""The parallelised Q-network (Gallici et al. 2024), with its authors' settings for CartPole."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks import Metrics, Network, Transition
from eqxrl.blocks.apply import module_of
from eqxrl.blocks.frames import stacked_space
from eqxrl.blocks.teams import team_size
from eqxrl.envs.spaces import Discrete
from eqxrl.envs.teams import num_agents_of
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import setting


class Batch(NamedTuple):
    """What the loss is given if the network has no memory.

    Attributes:
        target: The Q(λ) return, by the network that acted.
        reward: The reward as the target saw it, so normalised and scaled.
        next_obs: What the action led to. At an episode's end, its final observation.
        extras: Whatever `after_rollout` put into the rollout's `extras`.
    """

    obs: PyTree[Array]
    action: Int[Array, "*sample"]
    target: Float[Array, "*sample"]
    invalid: Bool[ArrayLike, "..."] = False
    reward: Any = None
    next_obs: PyTree[Array] = None
    extras: PyTree[Array] = None


class Sequences(NamedTuple):
    """What the loss is given if the network has a memory. A row is all the steps of one env.

    A `memory_window` keeps no `next_obs` and no `extras`, so with one those are `None`.

    Attributes:
        next_value: `max Q(s′, ·)` by the network that acted. It counts at the end of an episode
            and of the row.
    """

    steps: Transition
    next_value: Float[Array, "*row"]

    @property
    def obs(self) -> PyTree[Array]:
        return self.steps.obs

    @property
    def action(self) -> Int[Array, "*row"]:
        return self.steps.action

    @property
    def reward(self) -> Float[Array, "*row"]:
        return self.steps.reward

    @property
    def next_obs(self) -> PyTree[Array]:
        return self.steps.next_obs

    @property
    def extras(self) -> PyTree[Array]:
        return self.steps.extras


class PQNState(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector
    window: Sequences | None = None


class PQN(AbstractAgent[PQNState]):
    """PQN for discrete actions: Q(λ) on fresh rollouts, with no replay and no target network.

    ```python
    agent = eqxrl.PQN("CartPole-v1", num_envs=64)
    policy = eqxrl.train(agent, jax.random.key(0)).policy
    ```

    A network maps one observation to a Q-value per action, and needs layer norm to train stably.
    A recurrent one also takes and returns a memory. The agents of a team share the network, and
    with a `mixer` they learn one joint value, as in VDN and QMIX.
    """

    acts_in = (Discrete,)
    trains_teams = True

    total_timesteps: int = 500_000
    num_envs: int = 32
    num_steps: int = 64
    update_epochs: int = 4
    num_minibatches: int = 16
    q_lambda: float = setting(
        0.95,
        "The lambda of the Q(lambda) returns; 0 gives one-step targets.",
        at_least=0,
        at_most=1,
    )
    epsilon_start: float = 1.0
    epsilon_finish: float = 0.2
    epsilon_anneal_fraction: float = setting(
        0.2,
        "Fraction of training over which epsilon falls from epsilon_start to epsilon_finish.",
        at_least=0,
    )
    reward_scale: float = setting(
        0.1, "Multiply rewards by this for learning. Logged returns are not scaled.", above=0
    )
    lr: float = 1e-4
    anneal_lr: bool = True
    lr_schedule: blocks.Schedule = None
    gamma: float = 0.99
    max_grad_norm: float = 10.0
    actor_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    scale_images: bool = False
    normalize_reward: bool = False
    bootstrap_truncation: bool = True
    norm: nn.Norm = setting(
        "layer", "The normalisation layer before each activation; batch is batch renorm."
    )
    normalize_input: bool = setting(False, "Put a batch renorm before the first dense layer.")
    memory: nn.Memory | None = setting(
        None, "A recurrent layer, as wide as the last hidden layer; null is feed-forward."
    )
    memory_window: int = setting(
        0,
        "For a recurrent network, how many earlier steps to train on along with each rollout.",
        at_least=0,
    )
    add_last_action: bool = setting(
        False, "Give the recurrent layer the previous action as an input.", needs="memory"
    )
    mixer: Literal["none", "vdn", "qmix"] = setting(
        "none",
        "How a team's Q-values are combined; with none, each agent learns from its own reward.",
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [256,256], or [128] with network=conv.", above=0
    )
    activation: nn.Activation | None = setting(
        None, "Activation function of the hidden layers; null is relu."
    )
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["radam"] | Callable = setting(
        "radam", "radam or, in Python, a function from the learning rate to an optax optimiser."
    )

    def __check_init__(self) -> None:
        if self.mixer != "none" and num_agents_of(self.env) is None:
            raise InputError(
                f"mixer={self.mixer}: would have no effect, as {self.env.name} has no num_agents."
            )
        recurrent = self.memory is not None
        blocks.rows_to_shuffle(self, recurrent=recurrent, whole_teams=self.mixer != "none")
        # Convolutions have a layer norm under `batch` too, so only `none` changes those.
        reaches_torso = self.norm == "none" and self.network != "mlp"
        if self.norm != "layer" and self.hidden_sizes == () and not reaches_torso:
            raise InputError(f"norm={self.norm}: would have no effect with hidden_sizes=[].")

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def network_spec(self) -> nn.Spec:
        widths = (128,) if self.network == "conv" else (256, 256)
        usual, norms = {"hidden_sizes": widths, "activation": "relu"}, ("norm", "normalize_input")
        if self.memory is None:
            return nn.Spec(nn.LayerNormQNetwork, usual, norms)
        return nn.Spec(nn.RecurrentQNetwork, usual, (*norms, "memory", "add_last_action"))

    def init(self, key: PRNGKeyArray) -> PQNState:
        network_key, env_key = jax.random.split(key)
        network = self.init_network(network_key)
        optimizer = self.optimizer if callable(self.optimizer) else optax.radam
        trained = (network, self._init_mixer(key)) if self.mixer == "qmix" else network
        learner = blocks.Learner.init(trained, optimizer, elementwise=optimizer is optax.radam)
        collector = blocks.Collector.init(
            self.env,
            env_key,
            self.num_envs,
            network=network,
            normalize_obs=self.normalize_obs,
            scale_images=self.scale_images,
            normalize_reward=self.normalize_reward,
            frame_stack=self.frame_stack,
        )
        return PQNState(learner, collector, self._first_window(collector))

    def step(
        self, state: PQNState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[PQNState, Report]:
        explore_key, env_key, shuffle_key, loss_key = jax.random.split(key, 4)
        progress, duration = iteration / self.iterations, self.epsilon_anneal_fraction
        annealed = jnp.where(progress < duration, progress / duration, 1.0)
        epsilon = self.epsilon_start + annealed * (self.epsilon_finish - self.epsilon_start)
        lr = blocks.learning_rate(self, progress)

        # Act ε-greedily for num_steps, and store the transitions with `max Q(s′, ·)`.
        old_network = state.learner.network
        with_next_values = functools.partial(self.with_next_values, old_network)
        shape = (self.num_steps, blocks.num_rows(self.env, self.num_envs))
        collector, valued, episodes = state.collector.roll_out(
            self.env,
            self.q_network(old_network),
            lambda q_values, obs, noise: blocks.epsilon_greedy(q_values, obs, epsilon, noise),
            blocks.draw_exploration(explore_key, shape),
            env_key,
            postprocess=with_next_values,
            chunks=self.num_minibatches,  # so that it takes no more memory than an update
        )
        state, rollout, own_metrics = self.after_rollout(
            state._replace(collector=collector), valued.steps, blocks.spare_keys(key, ())
        )
        if rollout is not valued.steps:  # a subclass changed it
            rollout = blocks.with_memories(self.q_network(old_network), valued.steps, rollout)
            valued = blocks.map_in_chunks(with_next_values, rollout, self.num_minibatches)

        # Targets. With a memory they follow the network, and so are left to the loss.
        if self.mixer != "none":
            rollout = rollout._replace(reward=blocks.team_rewards(self.env, rollout.reward))
            valued = valued._replace(steps=rollout)
        state = state._replace(collector=state.collector.track_rewards(rollout, self.gamma))
        if rollout.memory is None:
            batch = self._samples(valued, state.collector)
        else:
            batch, window = self._sequences(valued, state.window, state.collector)
            state = state._replace(window=window)

        # Update, on each minibatch of each epoch.
        def update(learner: blocks.Learner, inputs: tuple[Array, PRNGKeyArray]) -> Any:
            rows, key = inputs
            minibatch = blocks.take(batch, rows)
            return learner.update(
                lambda network: self.compute_loss(network, minibatch, key), lr, self.max_grad_norm
            )

        indices = self._minibatch_indices(shuffle_key, recurrent=rollout.memory is not None)
        keys = jax.random.split(loss_key, len(indices))
        learner, metrics = blocks.scan(update, state.learner, (indices, keys))
        metrics = {**metrics, "epsilon": epsilon, **own_metrics}
        return state._replace(learner=learner), Report(episodes, metrics)

    def with_next_values(self, network: Network, steps: Transition) -> Sequences:
        """A flat batch of transitions, with `max Q(s′, ·)` for each."""

        def next_value(network: Network, row: Transition) -> Float[Array, ""]:
            memory = row.memory
            if memory is not None:  # as it is before any reset
                _, memory = blocks.forward(network, row.obs, memory)
                memory = blocks.after_action(network, memory, row.action)
            return blocks.best_value(blocks.forward(network, row.next_obs, memory)[0], row.next_obs)

        values = blocks.apply(self.q_network(network), steps, through=next_value)
        return Sequences(steps, self.team_values(network, values, steps.next_obs))

    def q_network(self, network: Any) -> Network:
        """With QMIX, the learner's network is a pair: the Q-network and the mixer."""
        return module_of(network)[0] if self.mixer == "qmix" else network

    def team_values(
        self, network: Any, values: Float[Array, " row"], obs: PyTree[Array]
    ) -> Float[Array, " row"]:
        """With a mixer, the team's value in place of each agent's."""
        if self.mixer == "none":
            return values
        mixer = module_of(network)[1] if self.mixer == "qmix" else None
        return blocks.team_values(self.env, mixer, values, obs)

    def after_rollout(
        self, state: PQNState, rollout: Transition, key: PRNGKeyArray
    ) -> tuple[PQNState, Transition, Metrics]:
        """Override this to work between acting and learning, such as to add a bonus to rewards.

        The rollout is shaped `[step, env]`. It has the env's own rewards, and observations as the
        network saw them. Targets are computed from the rollout that this returns, and each of the
        metrics becomes a curve. In a team, each agent of each env has a column.
        """
        return state, rollout, {}

    def compute_returns(
        self, steps: Transition, next_value: Float[Array, "step *env"], *, unroll: bool = False
    ) -> Float[Array, "step *env"]:
        """The Q(λ) returns of steps whose rewards are already scaled."""
        return blocks.lambda_returns(
            steps.reward,
            next_value,
            terminal=steps.terminated if self.bootstrap_truncation else steps.ended,
            ended=steps.ended,
            gamma=self.gamma,
            trace_lambda=self.q_lambda,
            invalid=steps.invalid,
            unroll=unroll,
        )

    def compute_loss(
        self, network: Network, batch: Batch | Sequences, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`½·mean((Q(s, a) − G)²)` on a minibatch, and its metrics."""
        q_network = self.q_network(network)
        if isinstance(batch, Sequences):
            values, statistics = blocks.apply_in_training(
                q_network, batch, key=key, through=self.sequence_values
            )
            mix_steps = jax.vmap(
                functools.partial(self.team_values, network), in_axes=1, out_axes=1
            )
            q_value, best = (mix_steps(each, batch.obs) for each in values)
            target, invalid = jax.vmap(self.sequence_targets)(batch, best), batch.steps.invalid
        else:
            q_values, statistics = blocks.apply_in_training(q_network, batch.obs, key=key)
            q_value = self.team_values(network, blocks.value_of(q_values, batch.action), batch.obs)
            target, invalid = batch.target, batch.invalid
        chex.assert_equal_shape([q_value, target])
        loss = 0.5 * blocks.valid_mean((q_value - target) ** 2, invalid)
        return loss, {"mean_q": blocks.valid_mean(q_value, invalid), **statistics}

    def sequence_values(self, network: Network, row: Sequences) -> tuple[Array, Array]:
        """At each step of one row, the Q-value of the action taken and that of the best."""

        def read(q_values: Array, obs: PyTree[Array], action: Array) -> tuple[Array, Array]:
            return blocks.value_of(q_values, action), blocks.best_value(q_values, obs)

        steps = row.steps
        inputs = (steps.obs, steps.memory, steps.ended, steps.action)
        return blocks.unroll(network, read, *inputs, actions=steps.action)

    def sequence_targets(
        self, row: Sequences, best: Float[Array, " step"]
    ) -> Float[Array, " step"]:
        """One row's targets, from the best Q-values of the steps after."""
        is_last = row.steps.ended.at[-1].set(True)
        next_value = jnp.where(is_last, row.next_value, jnp.roll(blocks.held_constant(best), -1))
        # This runs in every update, where a loop would cost a GPU more launches than all the rest.
        on_gpu = jax.default_backend() != "cpu"
        return self.compute_returns(row.steps, next_value, unroll=on_gpu)

    def policy(self, state: PQNState) -> Policy:
        return Policy(
            self.q_network(state.learner.network),
            blocks.observed_space(self.env),
            self.env.action_space,
            normalizer=state.collector.normalizer,
            exploration=self.epsilon_finish,
            frame_stack=self.frame_stack,
        )

    def _init_mixer(self, key: PRNGKeyArray) -> nn.QMixer:
        space = stacked_space(blocks.observed_space(self.env), self.frame_stack)
        key = blocks.same_on_all_devices(blocks.spare_keys(key, ()))
        return nn.QMixer(space, team_size(self.env), key=key)

    def _minibatch_indices(self, key: PRNGKeyArray, *, recurrent: bool) -> Int[Array, "update row"]:
        """A mixer needs the rows of a team together."""
        whole_teams = self.mixer != "none"
        size = blocks.rows_to_shuffle(self, recurrent=recurrent, whole_teams=whole_teams)
        indices = blocks.minibatch_indices(key, size, self.num_minibatches, self.update_epochs)
        return blocks.team_rows(self.env, indices) if whole_teams else indices

    def _scaled(self, steps: Transition, collector: blocks.Collector) -> Transition:
        return steps._replace(reward=collector.normalize_rewards(steps.reward) * self.reward_scale)

    def _samples(self, rollout: Sequences, collector: blocks.Collector) -> Batch:
        """A row per sample, with its target."""
        steps = self._scaled(rollout.steps, collector)
        batch = Batch(
            obs=steps.obs,
            action=steps.action,
            target=self.compute_returns(steps, rollout.next_value),
            invalid=steps.invalid,
            reward=steps.reward,
            next_obs=steps.next_obs,
            extras=steps.extras,
        )
        return blocks.flatten(batch)

    def _sequences(
        self, rollout: Sequences, window: Sequences | None, collector: blocks.Collector
    ) -> tuple[Sequences, Any]:
        """A row per env, with the memory at its start alone; and the next window."""
        if window is not None:
            rollout = rollout._replace(steps=rollout.steps._replace(next_obs=None, extras=None))
            rollout = jax.tree.map(lambda *parts: jnp.concatenate(parts), window, rollout)
            window = jax.tree.map(lambda leaf: leaf[-self.memory_window :], rollout)
        steps, next_value = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rollout)
        memory = jax.tree.map(lambda leaf: leaf[0], rollout.steps.memory)
        steps = self._scaled(steps, collector)._replace(memory=memory)
        return Sequences(steps, next_value), window

    def _first_window(self, collector: blocks.Collector) -> Sequences | None:
        """Invalid steps, each of which ends an episode, so that they teach nothing."""
        if not self.memory_window:
            return None
        if collector.memory is None:  # known only now, since your own network may have one
            raise InputError(
                f"memory_window={self.memory_window}: would have no effect with no memory."
            )
        blank = collector.blank_transition(self.env)
        yes = jnp.ones(len(blank.reward), bool)
        blank = blank._replace(obs=collector.obs, next_obs=None, memory=collector.memory)
        row = Sequences(blank._replace(truncated=yes, invalid=yes), blank.reward)
        return jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.memory_window, 0), row)
