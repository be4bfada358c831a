"""Proximal policy optimisation (Schulman et al. 2017), with PureJaxRL's defaults."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import distrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl import AbstractAgent, Box, InputError, Policy, Report, blocks, nn, setting


class PPOState(NamedTuple):
    learner: blocks.Learner
    envs: blocks.EnvBatch
    obs_normalizer: blocks.ObservationNormalizer
    reward_normalizer: blocks.RewardNormalizer


class Batch(NamedTuple):
    """What the updates learn from, as the network judged it before the first of them."""

    obs: PyTree[Shaped[Array, "sample ..."]]
    action: Shaped[Array, "sample ..."]
    log_prob: Float[Array, " sample"]
    value: Float[Array, " sample"]
    advantage: Float[Array, " sample"]


class PPO(AbstractAgent[PPOState]):
    """PPO for discrete, multi-discrete and continuous actions.

    A network maps one observation to `(distrax distribution, value)`.
    """

    total_timesteps: int = 500_000
    num_envs: int = 4
    num_steps: int = 128
    update_epochs: int = setting(4, "Passes over each rollout.", at_least=1, at_most=10_000)
    num_minibatches: int = setting(4, "Updates in each pass.", above=0)
    lr: float = 2.5e-4
    anneal_lr: bool = True
    gamma: float = 0.99
    gae_lambda: float = setting(0.95, "Decay of the advantage trace.", at_least=0, at_most=1)
    clip_eps: float = setting(0.2, "Clip range of the probability ratio and the value.", above=0)
    ent_coef: float = setting(0.01, "Weight of the entropy bonus.", at_least=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)
    max_grad_norm: float = 0.5
    normalize_obs: bool = False
    normalize_reward: bool = setting(False, "Scale rewards by the spread of discounted returns.")
    bootstrap_truncation: bool = True
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of each tower; null is [64,64], or [256,256] for continuous actions.", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of the towers; null is tanh.")
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        nn.check_factory(self.network, hidden_sizes=self.hidden_sizes, activation=self.activation)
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
        continuous = isinstance(self.env.action_space, Box)
        usual = {"hidden_sizes": (256, 256) if continuous else (64, 64), "activation": "tanh"}
        return nn.architecture(self, **usual)

    def init(self, key: PRNGKeyArray) -> PPOState:
        network_key, env_key = jax.random.split(key)
        network = nn.build_network(
            self.network, nn.ActorCritic, self.env, network_key, **self.implied_settings
        )
        optimizer = self.optimizer if callable(self.optimizer) else adam
        envs = blocks.EnvBatch.reset(self.env, env_key, self.num_envs)
        normalizer = blocks.ObservationNormalizer(
            self.env.observation_space, enabled=self.normalize_obs
        )
        return PPOState(
            blocks.Learner.init(network, optimizer, elementwise=optimizer is adam),
            envs,
            normalizer.update(envs.obs),
            blocks.RewardNormalizer.init(self.num_envs),
        )

    def step(
        self, state: PPOState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[PPOState, Report]:
        collect_key, shuffle_key = jax.random.split(key)
        state, rollout, episodes = self._collect(state, collect_key)
        batch = self._judge(state.learner.network, rollout)
        indices = blocks.minibatch_indices(
            shuffle_key, self.steps_per_iteration, self.num_minibatches, self.update_epochs
        )
        learner, metrics = self._learn(state.learner, batch, indices, iteration)
        targets = batch.value + batch.advantage
        metrics["explained_variance"] = blocks.explained_variance(batch.value, targets)
        return state._replace(learner=learner), Report(episodes, metrics)

    def policy(self, state: PPOState) -> Policy:
        spaces = (self.env.observation_space, self.env.action_space)
        return Policy(state.learner.network, *spaces, normalizer=state.obs_normalizer)

    def _collect(
        self, state: PPOState, key: PRNGKeyArray
    ) -> tuple[PPOState, blocks.Transition, blocks.Episodes]:
        """Roll out the policy. Only acting is sequential: noise comes before, and values after."""
        network = state.learner.network

        def sample(obs: PyTree[Array], noise: Array) -> Array:
            return blocks.sample_with_noise(self._predict(network, obs)[0], noise)

        def act(carry: Any, randomness: Any) -> Any:
            (envs, normalizer), (noise, chance) = carry, randomness
            obs = normalizer(envs.obs)
            action = jax.vmap(sample)(obs, noise)
            env_action = blocks.to_env_action(self.env.action_space, action)
            envs, transition, episodes = envs.step(self.env, env_action, chance)
            normalizer = normalizer.update(envs.obs)
            # The unclipped action is kept, because the ratio is about what was sampled.
            next_obs = normalizer(transition.next_obs)
            transition = transition._replace(obs=obs, action=action, next_obs=next_obs)
            return (envs, normalizer), (transition, episodes)

        noise_key, env_key = jax.random.split(key)
        one_obs = state.obs_normalizer(jax.tree.map(lambda leaf: leaf[0], state.envs.obs))
        shape = (self.num_steps, self.num_envs)
        noise = blocks.draw_action_noise(self._predict(network, one_obs)[0], noise_key, shape)
        chance = state.envs.draw_chance(self.env, env_key, self.num_steps)
        (envs, normalizer), (rollout, episodes) = jax.lax.scan(
            act, (state.envs, state.obs_normalizer), (noise, chance)
        )

        scaler = state.reward_normalizer
        if self.normalize_reward:
            scaler, reward = scaler.scale(rollout.reward, rollout.ended, self.gamma)
            rollout = rollout._replace(reward=reward)
        return PPOState(state.learner, envs, normalizer, scaler), rollout, episodes

    def _judge(self, network: Any, rollout: blocks.Transition) -> Batch:
        """Values, log-probabilities and advantages for a whole rollout at once."""
        flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rollout)
        log_prob, _, value = self._evaluate(network, flat.obs, flat.action)
        values_of = jax.vmap(lambda obs: self._predict(network, obs)[1])
        last_value = values_of(jax.tree.map(lambda leaf: leaf[-1], rollout.next_obs))
        next_value = jnp.concatenate([value[self.num_envs :], last_value])
        if self.bootstrap_truncation:  # the next row then belongs to another episode
            next_value = jax.lax.cond(
                flat.truncated.any(),
                lambda: jnp.where(flat.truncated, values_of(flat.next_obs), next_value),
                lambda: next_value,
            )
        advantage = blocks.gae(
            rollout.reward,
            value.reshape(rollout.reward.shape),
            next_value.reshape(rollout.reward.shape),
            terminal=rollout.terminated if self.bootstrap_truncation else rollout.ended,
            ended=rollout.ended,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )
        return Batch(flat.obs, flat.action, log_prob, value, advantage.ravel())

    def _learn(
        self,
        learner: blocks.Learner,
        batch: Batch,
        indices: Int[Array, "update sample"],
        iteration: Int[Array, ""],
    ) -> tuple[blocks.Learner, dict[str, Any]]:
        lr = self.lr * (1 - iteration / self.iterations) if self.anneal_lr else self.lr

        def update(learner: blocks.Learner, rows: Int[Array, " sample"]) -> Any:
            minibatch = blocks.take(batch, rows)
            return learner.update(lambda net: self._loss(net, minibatch), lr, self.max_grad_norm)

        return jax.lax.scan(update, learner, indices)

    def _loss(self, network: Any, batch: Batch) -> tuple[Float[Array, ""], dict[str, Array]]:
        log_prob, entropy, value = self._evaluate(network, batch.obs, batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio = jnp.exp(log_ratio)
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        target = batch.value + batch.advantage

        policy_loss = clipped_surrogate_loss(ratio, advantage, self.clip_eps)
        value_loss = clipped_value_loss(value, batch.value, target, self.clip_eps)
        loss = policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy.mean()
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy.mean(),
            "approx_kl": jnp.mean(ratio - 1 - log_ratio),
            "clip_fraction": jnp.mean(jnp.abs(ratio - 1) > self.clip_eps),
        }

    def _predict(
        self, network: Any, obs: PyTree[Array]
    ) -> tuple[distrax.Distribution, Float[Array, ""]]:
        """The distribution over legal actions, and the value, of one observation."""
        distribution, value = network(obs)
        return blocks.mask_distribution(distribution, obs, self.env.action_space), value.reshape(())

    def _evaluate(
        self, network: Any, obs: PyTree[Array], action: Shaped[Array, "sample ..."]
    ) -> tuple[Float[Array, " sample"], Float[Array, " sample"], Float[Array, " sample"]]:
        """Log-probabilities, entropies and values. Some distributions cannot leave a `vmap`."""

        def evaluate(obs: PyTree[Array], action: Array) -> Any:
            distribution, value = self._predict(network, obs)
            return distribution.log_prob(action), distribution.entropy(), value

        return jax.vmap(evaluate)(obs, action)


def adam(lr: Any) -> optax.GradientTransformation:
    return optax.adam(lr, eps=1e-5)


def clipped_surrogate_loss(
    ratio: Float[Array, " sample"],
    advantage: Float[Array, " sample"],
    clip_eps: Float[ArrayLike, ""],
) -> Float[Array, ""]:
    """`−mean(min(r·A, clip(r, 1 − ε, 1 + ε)·A))`"""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()


def clipped_value_loss(
    value: Float[Array, " sample"],
    old_value: Float[Array, " sample"],
    target: Float[Array, " sample"],
    clip_eps: Float[ArrayLike, ""],
) -> Float[Array, ""]:
    """`½·mean(max((V − target)², (clip(V, V_old − ε, V_old + ε) − target)²))`"""
    chex.assert_equal_shape([value, old_value, target])
    clipped = jnp.clip(value, old_value - clip_eps, old_value + clip_eps)
    return 0.5 * jnp.maximum((value - target) ** 2, (clipped - target) ** 2).mean()
