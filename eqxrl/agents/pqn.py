"""The parallelised Q-network (Gallici et al. 2024), with its authors' settings for CartPole."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl import AbstractAgent, Discrete, InputError, Policy, Report, blocks, nn, setting


class PQNState(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector


class Batch(NamedTuple):
    obs: PyTree[Array]
    action: Int[Array, "*sample"]
    target: Float[Array, "*sample"]
    invalid: Bool[ArrayLike, "..."] = False


class PQN(AbstractAgent[PQNState]):
    """PQN for discrete actions: Q(λ) on fresh rollouts, with no replay and no target network.

    A network maps one observation to a Q-value per action. Layer norm is what keeps it stable.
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
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [256,256], or [128] after conv.", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["radam"] | Callable = setting("radam", "RAdam, or in Python a factory.")

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation")
        if self.steps_per_iteration % self.num_minibatches:
            raise InputError(
                f"num_minibatches={self.num_minibatches}: must divide the batch of "
                f"num_envs * num_steps = {self.steps_per_iteration} samples."
            )

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def implied_settings(self) -> dict[str, Any]:
        widths = (128,) if self.network == "conv" else (256, 256)
        return nn.architecture(self, hidden_sizes=widths, activation="relu")

    def init(self, key: PRNGKeyArray) -> PQNState:
        network_key, env_key = jax.random.split(key)
        network = nn.build_network(
            self.network, nn.LayerNormQNetwork, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else optax.radam
        seen: Any = {"normalize_obs": self.normalize_obs, "frame_stack": self.frame_stack}
        return PQNState(
            blocks.Learner.init(network, optimizer, elementwise=optimizer is optax.radam),
            blocks.Collector.init(self.env, env_key, self.num_envs, **seen),
        )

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
        targets = self._targets(rollout, next_value)
        batch = blocks.flatten(Batch(rollout.obs, rollout.action, targets, rollout.invalid))

        def update(learner: blocks.Learner, inputs: tuple[Array, PRNGKeyArray]) -> Any:
            rows, key = inputs
            minibatch = blocks.take(batch, rows)
            return learner.update(
                lambda network: self.compute_loss(network, minibatch, key), lr, self.max_grad_norm
            )

        indices = blocks.minibatch_indices(
            shuffle_key, self.steps_per_iteration, self.num_minibatches, self.update_epochs
        )
        keys = jax.random.split(loss_key, len(indices))
        learner, metrics = blocks.scan(update, state.learner, (indices, keys))
        return PQNState(learner, collector), Report(episodes, {**metrics, "epsilon": epsilon})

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
        q_values = blocks.apply(network, batch.next_obs)
        next_value = jax.vmap(blocks.best_value)(q_values, batch.next_obs)
        return batch._replace(next_obs=None), next_value

    def _targets(
        self, rollout: blocks.Transition, next_value: Float[Array, "step env"]
    ) -> Float[Array, "step env"]:
        return blocks.lambda_returns(
            rollout.reward * self.reward_scale,
            next_value,
            terminal=rollout.terminated if self.bootstrap_truncation else rollout.ended,
            ended=rollout.ended,
            gamma=self.gamma,
            trace_lambda=self.q_lambda,
            invalid=rollout.invalid,
        )

    def compute_loss(
        self, network: blocks.Network, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], blocks.Metrics]:
        """`½·mean((Q(s, a) − G)²)` on a minibatch, and its metrics."""
        q_values, statistics = blocks.apply_in_training(network, batch.obs, key=key)
        q_value = blocks.value_of(q_values, batch.action)
        chex.assert_equal_shape([q_value, batch.target])
        loss = 0.5 * blocks.valid_mean((q_value - batch.target) ** 2, batch.invalid)
        return loss, {"mean_q": blocks.valid_mean(q_value, batch.invalid), **statistics}
