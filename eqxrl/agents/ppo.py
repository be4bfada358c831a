"""Proximal policy optimisation (Schulman et al. 2017), with PureJaxRL's defaults."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl import AbstractAgent, Box, InputError, Policy, Report, blocks, nn, setting
from eqxrl.blocks import clipped_surrogate_loss, clipped_value_loss, drift_loss, standardized

# By memory: the widths of the towers or heads, their nonlinearity, and the memory's size.
ARCHITECTURES = {
    None: {"hidden_sizes": (64, 64), "activation": "tanh"},
    "gru": {"hidden_sizes": (128,), "activation": "relu", "memory_size": 128},
    "lstm": {"hidden_sizes": (128,), "activation": "relu", "memory_size": 128},
    "mingru": {"hidden_sizes": (128,), "activation": "relu", "memory_size": 128},
    "s5": {"hidden_sizes": (128, 128), "activation": "leaky_relu", "memory_size": 256},
}
OPTIONAL_PARTS = ("critic_hidden_sizes", "initial_std", "state_dependent_std")


class PPOState(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector
    reward_normalizer: blocks.RewardNormalizer


class Batch(NamedTuple):
    """What the updates learn from, as the network judged it before the first of them.

    A row is a sample, or with a memory all the steps of one env, which are replayed from `memory`.
    """

    obs: PyTree[Array]
    action: Shaped[Array, "..."]
    log_prob: Float[Array, "*row"]
    value: Float[Array, "*row"]
    advantage: Float[Array, "*row"]
    ended: Bool[Array, "*row"]
    weight: Float[Array, "*row"]
    """0 for an invalid step. In a minibatch, the others make up for those."""
    memory: PyTree[Array] = None
    old_value: Any = None
    """What the value is clipped around, where that is not `value`."""


class PPO(AbstractAgent[PPOState]):
    """PPO for discrete, multi-discrete and continuous actions, with or without a memory.

    A network maps one observation to `(distrax distribution, value)`. A recurrent one also takes
    and gives a memory.
    """

    total_timesteps: int = 500_000
    num_envs: int = 4
    num_steps: int = 128
    update_epochs: int = 4
    num_minibatches: int = 4
    lr: float = 2.5e-4
    anneal_lr: bool = setting(
        True, "Decay the learning rate linearly over the run.", unless="lr_schedule"
    )
    lr_schedule: Literal["constant", "linear", "cosine", "adaptive"] | Callable | None = None
    gamma: float = 0.99
    reward_scale: float = setting(1.0, "What rewards are multiplied by in targets.", above=0)
    gae_lambda: float = setting(0.95, "Decay of the advantage trace.", at_least=0, at_most=1)
    objective: Literal["clip", "dpo"] = setting("clip", "The clipped surrogate, or DPO's drift.")
    clip_eps: float = setting(0.2, "Clip range of the probability ratio and the value.", above=0)
    clip_value: bool = setting(True, "Clip the value too; false takes its plain squared error.")
    normalize_advantage: bool = setting(True, "Standardise the advantages of each minibatch.")
    target_kl: float | None = setting(
        None,
        "Skip an iteration's other updates once approx_kl passes 1.5 times this. An adaptive rate "
        "steers approx_kl to it instead, and there null is 0.01.",
        above=0,
    )
    dpo_alpha: float = setting(2.0, "Where DPO's drift sets in for a good action.", above=0)
    dpo_beta: float = setting(0.6, "Where DPO's drift sets in for a bad action.", above=0)
    ent_coef: float = setting(0.01, "Weight of the entropy bonus.", at_least=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)
    max_grad_norm: float = 0.5
    actor_obs: nn.Entries = None
    critic_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    normalize_reward: bool = setting(False, "Scale rewards by the spread of discounted returns.")
    bootstrap_truncation: bool = True
    memory: nn.Memory | None = setting(None, "A recurrent layer that both heads share.")
    memory_size: int | None = setting(
        None, "Width of the memory; null is 128, or 256 for s5.", at_least=2, at_most=8192
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Hidden widths of the actor and of the critic; null is [64,64], or [256,256] for "
        "continuous actions. After a memory, null is [128], or [128,128] for s5.",
        above=0,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Other widths for the critic.", above=0
    )
    activation: nn.Activation | None = setting(
        None, "The nonlinearity; null is tanh. With a memory it is relu, or leaky_relu for s5."
    )
    layer_norm: bool = setting(False, "Put a layer norm before each activation.")
    initial_std: float | None = setting(
        None, "The first spread of continuous actions; null is 1.", above=0
    )
    state_dependent_std: bool = setting(False, "Let their spread depend on the observation.")
    squash: bool = setting(False, "Bring actions within their bounds by tanh, not by clipping.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation", "layer_norm", "memory", "memory_size")
        nn.check_factory(self, *OPTIONAL_PARTS)
        nn.check_continuous(self, "initial_std", "state_dependent_std", "squash")
        if self.memory_size and not self.memory:
            raise InputError(
                f"memory_size={self.memory_size}: would have no effect with no memory."
            )
        if self.layer_norm and self.hidden_sizes == () and not self.critic_hidden_sizes:
            raise InputError("layer_norm=true: would have no effect with hidden_sizes=[].")
        if self.target_kl is not None and self.update_epochs * self.num_minibatches == 1:
            raise InputError("target_kl: would have no effect with one update per iteration.")
        blocks.rows_to_shuffle(self, recurrent=self.memory is not None)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def implied_settings(self) -> dict[str, Any]:
        usual = ARCHITECTURES[self.memory] | {"layer_norm": False}
        if not self.memory and isinstance(self.env.action_space, Box):
            usual = usual | {"hidden_sizes": (256, 256)}
        return nn.architecture(self, **usual, **nn.given(self, "memory", *OPTIONAL_PARTS))

    def init(self, key: PRNGKeyArray) -> PPOState:
        network_key, env_key = jax.random.split(key)
        default = nn.RecurrentActorCritic if self.memory else nn.ActorCritic
        network = nn.build_network(
            self.network, default, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else adam
        seen: Any = {"normalize_obs": self.normalize_obs, "frame_stack": self.frame_stack}
        learner = blocks.Learner.init(network, optimizer, elementwise=optimizer is adam)
        return PPOState(
            blocks.with_adaptive_rate(learner) if self.lr_schedule == "adaptive" else learner,
            blocks.Collector.init(self.env, env_key, self.num_envs, network=network, **seen),
            blocks.RewardNormalizer.init(self.num_envs),
        )

    def step(
        self, state: PPOState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[PPOState, Report]:
        collect_key, shuffle_key, loss_key = jax.random.split(key, 3)
        state, rollout, episodes = self._collect(state, collect_key)
        batch = self._add_advantages(state, rollout)
        rows = blocks.rows_to_shuffle(self, recurrent=batch.memory is not None)
        indices = blocks.minibatch_indices(
            shuffle_key, rows, self.num_minibatches, self.update_epochs
        )
        learner, metrics = self._learn(state.learner, batch, indices, iteration, loss_key)
        targets = batch.value + batch.advantage
        metrics["explained_variance"] = blocks.explained_variance(
            batch.value, targets, batch.weight == 0
        )
        return state._replace(learner=learner), Report(episodes, metrics)

    def policy(self, state: PPOState) -> Policy:
        spaces = (self.env.observation_space, self.env.action_space)
        seen: Any = {"normalizer": state.collector.normalizer, "frame_stack": self.frame_stack}
        return Policy(state.learner.network, *spaces, squashed=self.squash, **seen)

    def _collect(
        self, state: PPOState, key: PRNGKeyArray
    ) -> tuple[PPOState, blocks.Judged, blocks.Episodes]:
        """Roll out the policy. Only acting is sequential: noise comes before, and values after."""
        network, collector, scaler = state.learner.network, state.collector, state.reward_normalizer
        space, bootstrap = self.env.action_space, self.bootstrap_truncation

        def choose(output: Any, obs: PyTree[Array], noise: Array) -> Array:
            return blocks.sample_with_noise(blocks.mask_distribution(output[0], obs, space), noise)

        noise_key, env_key = jax.random.split(key)
        obs, memory = jax.tree.map(lambda leaf: leaf[0], (collector.obs, collector.memory))
        (distribution, _), _ = blocks.forward(network, obs, memory)
        like = blocks.mask_distribution(distribution, obs, space)
        collector, rollout, episodes = collector.roll_out(
            self.env,
            network,
            choose,
            blocks.draw_action_noise(like, noise_key, (self.num_steps, self.num_envs)),
            env_key,
            digest=lambda steps: blocks.judge(network, space, steps, final_values=bootstrap),
            pieces=self.num_minibatches,  # so that judging takes no more memory than an update
            squash=self.squash,
        )
        if self.normalize_reward:
            steps = rollout.transition
            scaler, reward = scaler.scale(steps.reward, steps.ended, self.gamma, steps.invalid)
            rollout = rollout._replace(transition=steps._replace(reward=reward))
        return PPOState(state.learner, collector, scaler), rollout, episodes

    def _add_advantages(self, state: PPOState, rollout: blocks.Judged) -> Batch:
        steps, log_prob, value, final_value = rollout
        network, collector = state.learner.network, state.collector
        last_value = blocks.state_values(network, collector.obs, collector.memory)
        next_value = jnp.concatenate([value[1:], last_value[None]])
        advantage = blocks.gae(
            steps.reward * self.reward_scale,
            value,
            jnp.where(steps.truncated, final_value, next_value),
            terminal=steps.terminated if self.bootstrap_truncation else steps.ended,
            ended=steps.ended,
            gamma=self.gamma,
            trace_lambda=self.gae_lambda,
            invalid=steps.invalid,
        )
        weight = 1 - steps.invalid.astype(jnp.float32)
        batch = Batch(steps.obs, steps.action, log_prob, value, advantage, steps.ended, weight)
        if steps.memory is None:
            return blocks.flatten(batch)
        by_env = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch)
        return by_env._replace(memory=jax.tree.map(lambda leaf: leaf[0], steps.memory))

    def _learn(
        self,
        learner: blocks.Learner,
        batch: Batch,
        indices: Int[Array, "update sample"],
        iteration: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[blocks.Learner, blocks.Metrics]:
        acted, adapts = learner.network, self.lr_schedule == "adaptive"
        lr = self.lr if adapts else blocks.learning_rate(self, iteration / self.iterations)

        def update(learner: blocks.Learner, inputs: tuple[Array, Array, PRNGKeyArray]) -> Any:
            rows, weight, key = inputs
            minibatch = blocks.take(batch, rows)._replace(weight=weight)
            if not blocks.is_plain(acted):  # or dropout and batch statistics would move the ratio
                (log_prob, _, value), _ = self._evaluate(acted, minibatch, key)
                minibatch = minibatch._replace(log_prob=log_prob, old_value=value)
            learner, metrics = learner.update(
                lambda network: self.compute_loss(network, minibatch, key), lr, self.max_grad_norm
            )
            if adapts:
                learner, metrics["lr"] = blocks.adapt_rate(learner, lr, metrics, self.target_kl)
            return learner, metrics

        weights = jax.vmap(lambda w: w * w.size / jnp.maximum(w.sum(), 1))(batch.weight[indices])
        inputs = (indices, weights, jax.random.split(key, len(indices)))
        if adapts or (target_kl := self.target_kl) is None:
            return blocks.scan(update, learner, inputs)
        return blocks.scan_until(
            lambda seen: seen["approx_kl"] > 1.5 * target_kl, update, learner, inputs
        )

    def _evaluate(self, network: blocks.Network, batch: Batch, key: PRNGKeyArray) -> Any:
        """Log-probabilities, entropies and values in training, and the network's statistics."""
        read = functools.partial(blocks.read_output, self.env.action_space, squash=self.squash)

        def evaluate(network: blocks.Network, row: Batch) -> Any:
            if row.memory is None:
                return read(network(row.obs), row.obs, row.action)
            return blocks.unroll(network, read, row.obs, row.memory, row.ended, row.action)

        return blocks.apply_in_training(network, batch, key=key, through=evaluate)

    def compute_loss(
        self, network: blocks.Network, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], blocks.Metrics]:
        """`policy loss + vf_coef·value loss − ent_coef·entropy` on a minibatch, and its metrics."""
        (log_prob, entropy, value), statistics = self._evaluate(network, batch, key)
        log_ratio, weight = log_prob - batch.log_prob, batch.weight
        ratio = jnp.exp(log_ratio)
        advantage, target = batch.advantage, batch.value + batch.advantage
        if self.normalize_advantage:
            advantage = standardized(advantage, weight)

        if self.objective == "dpo":
            policy_loss = drift_loss(log_ratio, advantage, self.dpo_alpha, self.dpo_beta, weight)
        else:
            policy_loss = clipped_surrogate_loss(ratio, advantage, self.clip_eps, weight)
        if self.clip_value:
            old_value = batch.value if batch.old_value is None else batch.old_value
            value_loss = clipped_value_loss(value, old_value, target, self.clip_eps, weight)
        else:
            value_loss = 0.5 * jnp.mean(weight * (value - target) ** 2)
        entropy = jnp.mean(weight * entropy)
        return policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": jnp.mean(weight * (ratio - 1 - log_ratio)),
            "clip_fraction": jnp.mean(weight * (jnp.abs(ratio - 1) > self.clip_eps)),
            **statistics,
        }


def adam(lr: Any) -> optax.GradientTransformation:
    return optax.adam(lr, eps=1e-5)
