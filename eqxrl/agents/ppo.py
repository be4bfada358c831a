"""Proximal policy optimisation (Schulman et al. 2017), with PureJaxRL's defaults."""

import dataclasses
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
from eqxrl.envs.spaces import boxes_in
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import setting, show


class PPOState(NamedTuple):
    learner: blocks.Learner
    collector: blocks.Collector
    reward_normalizer: blocks.RewardNormalizer


class Batch(NamedTuple):
    """What the loss is given. A row is one sample or, with a memory, all the steps of one env.

    Attributes:
        log_prob: The action's log-probability, by the network that acted.
        value: The observation's value, by the network that acted.
        weight: 0 for an invalid step. In a minibatch, the other weights make up for those.
        memory: What a recurrent network remembered at the start of the row.
        old_value: What the value is clipped around, where that is not `value`.
        reward: The reward as the advantages saw it, so normalised and scaled.
        next_obs: What the action led to. At an episode's end, its final observation.
        extras: Whatever `after_rollout` put into the rollout's `extras`.
    """

    obs: PyTree[Array]
    action: PyTree[Array]
    log_prob: Float[Array, "*row"]
    value: Float[Array, "*row"]
    advantage: Float[Array, "*row"]
    ended: Bool[Array, "*row"]
    weight: Float[Array, "*row"]
    memory: PyTree[Array] = None
    old_value: Any = None
    reward: Any = None
    next_obs: PyTree[Array] = None
    extras: PyTree[Array] = None


class PPO(AbstractAgent[PPOState]):
    """PPO for discrete, multi-discrete, continuous and mixed actions, optionally recurrent.

    ```python
    agent = eqxrl.PPO("CartPole-v1", total_timesteps=100_000, lr=1e-3)
    policy = eqxrl.train(agent, jax.random.key(0)).policy
    ```

    A network maps one observation to `(distrax distribution, value)`. A recurrent one also takes
    and returns a memory. For a dict or tuple of actions, the distribution is a `distrax.Joint`,
    such as `distrax.Joint({"foot": categorical, "force": normal})`.

    The agents of a team share the network. That is IPPO, or with a `privileged_state` MAPPO.
    """

    acts_in = (*AbstractAgent.acts_in, dict, tuple)
    trains_teams = True

    total_timesteps: int = 500_000
    num_envs: int = 4
    num_steps: int = 128
    update_epochs: int = 4
    num_minibatches: int = 4
    lr: float = 2.5e-4
    anneal_lr: bool = True
    lr_schedule: Literal["constant", "linear", "cosine", "adaptive"] | Callable | None = None
    gamma: float = 0.99
    reward_scale: float = setting(
        1.0, "Multiply rewards by this for learning. Logged returns are not scaled.", above=0
    )
    gae_lambda: float = setting(
        0.95, "Decay of the advantage trace. This is GAE's lambda.", at_least=0, at_most=1
    )
    objective: Literal["clip", "dpo"] = setting(
        "clip", "The policy loss: clip is PPO's, and dpo is discovered policy optimisation's."
    )
    clip_eps: float = setting(0.2, "Clip range of the probability ratio and the value.", above=0)
    clip_value: bool = setting(
        True, "Clip the value loss by clip_eps; false uses the plain squared error."
    )
    normalize_advantage: bool = setting(True, "Standardise the advantages of each minibatch.")
    target_kl: float | None = setting(
        None,
        "Skip an iteration's remaining updates once approx_kl exceeds 1.5 times this. With "
        "lr_schedule=adaptive, it is instead the KL that the learning rate is adjusted to reach, "
        "and null is 0.01.",
        above=0,
    )
    dpo_alpha: float = setting(
        2.0, "With objective=dpo, the scale of the drift penalty for positive advantages.", above=0
    )
    dpo_beta: float = setting(
        0.6, "With objective=dpo, the scale of the drift penalty for negative advantages.", above=0
    )
    ent_coef: float = setting(0.01, "Weight of the entropy bonus.", at_least=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)
    max_grad_norm: float = 0.5
    actor_obs: nn.Entries = None
    critic_obs: nn.Entries = None
    frame_stack: int = 1
    channels_first: bool | None = None
    normalize_obs: bool = False
    scale_images: bool = False
    normalize_reward: bool = False
    bootstrap_truncation: bool = True
    memory: nn.Memory | None = setting(
        None, "A recurrent layer that the actor and the critic share; null is feed-forward."
    )
    memory_size: int | None = setting(
        None,
        "Width of the recurrent layer; null is 128, or 256 for memory=s5.",
        at_least=2,
        at_most=8192,
    )
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Hidden widths of the actor and of the critic; null is [64,64], or [256,256] for "
        "continuous actions. With memory set, null is [128], or [128,128] for s5.",
        above=0,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Hidden widths of the critic; null follows hidden_sizes.", above=0
    )
    activation: nn.Activation | None = setting(
        None,
        "Activation function; null is tanh. With memory set, null is relu, or leaky_relu for s5.",
    )
    layer_norm: bool = setting(False, "Put a layer norm before each activation.")
    initial_std: float | None = setting(
        None, "Initial standard deviation of continuous actions; null is 1.", above=0
    )
    state_dependent_std: bool = setting(
        False, "Let the standard deviation of continuous actions depend on the observation."
    )
    squash: bool = setting(
        False, "Keep continuous actions within their bounds with tanh instead of clipping."
    )
    network: nn.Torso | Callable = "mlp"
    optimizer: Literal["adam"] | Callable = "adam"

    def __check_init__(self) -> None:
        env, boxes = self.env.name, boxes_in(self.env.action_space)
        for name in ("initial_std", "state_dependent_std", "squash"):
            value = getattr(self, name)
            if value is not None and value is not False and not boxes:
                raise InputError(
                    f"{name}={show(value)}: would have no effect, as {env} has discrete actions."
                )
        if self.squash and not all(box.is_bounded for box in boxes):
            raise InputError(f"squash=true: needs bounds, and the actions of {env} have none.")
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
    def network_spec(self) -> nn.Spec:
        settings = ("critic_hidden_sizes", "layer_norm", "initial_std", "state_dependent_std")
        if self.memory is None:
            widths = (256, 256) if boxes_in(self.env.action_space) else (64, 64)
            return nn.Spec(nn.ActorCritic, {"hidden_sizes": widths, "activation": "tanh"}, settings)
        usual = {"hidden_sizes": (128,), "activation": "relu", "memory_size": 128}
        if self.memory == "s5":
            usual = {"hidden_sizes": (128, 128), "activation": "leaky_relu", "memory_size": 256}
        return nn.Spec(nn.RecurrentActorCritic, usual, ("memory", *settings))

    def init(self, key: PRNGKeyArray) -> PPOState:
        network_key, env_key = jax.random.split(key)
        network = self.init_network(network_key)
        optimizer = self.optimizer if callable(self.optimizer) else adam
        learner = blocks.Learner.init(network, optimizer, elementwise=optimizer is adam)
        if self.lr_schedule == "adaptive":
            learner = dataclasses.replace(learner, rate_multiple=jnp.ones((), jnp.float32))
        collector = blocks.Collector.init(
            self.env,
            env_key,
            self.num_envs,
            network=network,
            normalize_obs=self.normalize_obs,
            scale_images=self.scale_images,
            frame_stack=self.frame_stack,
        )
        rewards = blocks.RewardNormalizer.init(blocks.num_rows(self.env, self.num_envs))
        return PPOState(learner, collector, rewards)

    def step(
        self, state: PPOState, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[PPOState, Report]:
        act_key, shuffle_key, loss_key = jax.random.split(key, 3)
        old_network = state.learner.network

        # Act for num_steps, and store the transitions with their values and log-probabilities.
        collector, evaluated, episodes = self.collect_rollout(old_network, state.collector, act_key)
        state, rollout, own_metrics = self.after_rollout(
            state._replace(collector=collector), evaluated.transition, blocks.spare_keys(key, ())
        )
        next_value = None
        if rollout is not evaluated.transition:  # a subclass changed it
            evaluated = self._evaluate_changed(old_network, evaluated.transition, rollout)
            next_value = evaluated.final_value

        # Advantages.
        if self.normalize_reward:
            normalizer, reward = state.reward_normalizer.scale(
                rollout.reward, rollout.ended, self.gamma, rollout.invalid
            )
            state = state._replace(reward_normalizer=normalizer)
            evaluated = evaluated._replace(transition=evaluated.transition._replace(reward=reward))
        batch = self.compute_advantages(old_network, collector, evaluated, next_value)

        # Update, on each minibatch of each epoch.
        rows = blocks.rows_to_shuffle(self, recurrent=batch.memory is not None)
        indices = blocks.minibatch_indices(
            shuffle_key, rows, self.num_minibatches, self.update_epochs
        )
        learner, metrics = self.run_updates(
            state.learner, old_network, batch, indices, iteration, loss_key
        )

        returns = batch.value + batch.advantage
        metrics["explained_variance"] = blocks.explained_variance(
            batch.value, returns, batch.weight == 0
        )
        return state._replace(learner=learner), Report(episodes, metrics | own_metrics)

    def collect_rollout(
        self, network: Network, collector: blocks.Collector, key: PRNGKeyArray
    ) -> tuple[blocks.Collector, blocks.Judged, blocks.Episodes]:
        """Roll out the policy. Only acting is sequential: noise comes before, and values after."""
        space = self.env.action_space

        def sample_action(output: Any, obs: PyTree[Array], noise: PyTree[Array]) -> PyTree[Array]:
            distribution, _ = output
            legal = blocks.mask_distribution(distribution, obs, space)
            return blocks.sample_with_noise(legal, noise)

        def values_and_log_probs(steps: Transition) -> blocks.Judged:
            return blocks.judge(network, space, steps, final_values=self.bootstrap_truncation)

        noise_key, env_key = jax.random.split(key)
        obs, memory = jax.tree.map(lambda leaf: leaf[0], (collector.obs, collector.memory))
        (distribution, _), _ = blocks.forward(network, obs, memory)
        example = blocks.mask_distribution(distribution, obs, space)
        shape = (self.num_steps, blocks.num_rows(self.env, self.num_envs))
        return collector.roll_out(
            self.env,
            network,
            sample_action,
            blocks.draw_action_noise(example, noise_key, shape),
            env_key,
            postprocess=values_and_log_probs,
            chunks=self.num_minibatches,  # so that it takes no more memory than an update
            squash=self.squash,
        )

    def after_rollout(
        self, state: PPOState, rollout: Transition, key: PRNGKeyArray
    ) -> tuple[PPOState, Transition, Metrics]:
        """Override this to work between acting and learning, such as to add a bonus to rewards.

        The rollout is shaped `[step, env]`. It has the env's own rewards, and observations as the
        network saw them. Advantages are computed from the rollout that this returns, and each of
        the metrics becomes a curve. In a team, each agent of each env has a column.
        """
        return state, rollout, {}

    def compute_advantages(
        self,
        network: Network,
        collector: blocks.Collector,
        evaluated: blocks.Judged,
        next_value: Float[Array, "step env"] | None = None,
    ) -> Batch:
        """Generalised advantage estimates, in a batch with the loss's other inputs."""
        rollout, log_prob, value, final_value = evaluated
        if next_value is None:  # each step leads to the next, and the last to the envs as they are
            last_value = blocks.state_values(network, collector.obs, collector.memory)
            next_value = jnp.concatenate([value[1:], last_value[None]])
        reward = rollout.reward * self.reward_scale
        advantage = blocks.gae(
            reward,
            value,
            jnp.where(rollout.truncated, final_value, next_value),
            terminal=rollout.terminated if self.bootstrap_truncation else rollout.ended,
            ended=rollout.ended,
            gamma=self.gamma,
            trace_lambda=self.gae_lambda,
            invalid=rollout.invalid,
        )
        batch = Batch(
            obs=rollout.obs,
            action=rollout.action,
            log_prob=log_prob,
            value=value,
            advantage=advantage,
            weight=1 - rollout.invalid.astype(jnp.float32),
            ended=rollout.ended,
            reward=reward,
            next_obs=rollout.next_obs,
            extras=rollout.extras,
        )
        if rollout.memory is None:
            return blocks.flatten(batch)
        by_env = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch)
        return by_env._replace(memory=jax.tree.map(lambda leaf: leaf[0], rollout.memory))

    def compute_loss(
        self, network: Network, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`policy loss + vf_coef·value loss − ent_coef·entropy` on a minibatch, and its metrics."""
        (log_prob, entropy, value), statistics = self.evaluate_actions(network, batch, key)
        weight = blocks.policy_weights(self.env, batch.obs, batch.weight)
        log_ratio = log_prob - batch.log_prob
        ratio = jnp.exp(log_ratio)
        advantage, returns = batch.advantage, batch.value + batch.advantage
        if self.normalize_advantage:
            advantage = blocks.standardized(advantage, weight)

        if self.objective == "dpo":
            policy_loss = drift_loss(log_ratio, advantage, self.dpo_alpha, self.dpo_beta, weight)
        else:
            policy_loss = clipped_surrogate_loss(ratio, advantage, self.clip_eps, weight)
        if self.clip_value:
            old_value = batch.value if batch.old_value is None else batch.old_value
            value_loss = clipped_value_loss(value, old_value, returns, self.clip_eps, batch.weight)
        else:
            value_loss = 0.5 * jnp.mean(batch.weight * (value - returns) ** 2)
        entropy = jnp.mean(weight * entropy)

        loss = policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": jnp.mean(weight * (ratio - 1 - log_ratio)),
            "clip_fraction": jnp.mean(weight * (jnp.abs(ratio - 1) > self.clip_eps)),
            **statistics,
        }

    def evaluate_actions(self, network: Network, batch: Batch, key: PRNGKeyArray) -> Any:
        """Log-probabilities, entropies and values in training, and the network's statistics."""
        read = functools.partial(blocks.read_output, self.env.action_space, squash=self.squash)

        def evaluate(network: Network, row: Batch) -> Any:
            if row.memory is None:
                return read(network(row.obs), row.obs, row.action)
            return blocks.unroll(network, read, row.obs, row.memory, row.ended, row.action)

        return blocks.apply_in_training(network, batch, key=key, through=evaluate)

    def run_updates(
        self,
        learner: blocks.Learner,
        old_network: Network,
        batch: Batch,
        indices: Int[Array, "update sample"],
        iteration: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[blocks.Learner, Metrics]:
        """A gradient step on the minibatch at each row of `indices`.

        With dropout or batch norm, the old log-probabilities and values are recomputed with each
        minibatch's own keys and statistics, so that the probability ratio starts at exactly 1.
        That costs one more forward pass. With a memory, batch norm sees one step of the
        minibatch's envs at a time, so it needs many envs in each minibatch.
        """
        is_adaptive = self.lr_schedule == "adaptive"
        lr = self.lr if is_adaptive else blocks.learning_rate(self, iteration / self.iterations)

        def update(learner: blocks.Learner, inputs: tuple[Array, Array, PRNGKeyArray]) -> Any:
            rows, weight, key = inputs
            minibatch = blocks.take(batch, rows)._replace(weight=weight)
            # Dropout and batch statistics must not move the ratio, so both networks share them.
            if not blocks.is_plain(old_network):
                (log_prob, _, value), _ = self.evaluate_actions(old_network, minibatch, key)
                minibatch = minibatch._replace(log_prob=log_prob, old_value=value)
            learner, metrics = learner.update(
                lambda network: self.compute_loss(network, minibatch, key), lr, self.max_grad_norm
            )
            if is_adaptive:
                learner, metrics["lr"] = adapt_rate(learner, lr, metrics, self.target_kl)
            return learner, metrics

        weights = jax.vmap(blocks.normalize_weights)(batch.weight[indices])
        inputs = (indices, weights, jax.random.split(key, len(indices)))
        if is_adaptive or (target_kl := self.target_kl) is None:
            return blocks.scan(update, learner, inputs)
        return blocks.scan_until(
            lambda metrics: metrics["approx_kl"] > 1.5 * target_kl, update, learner, inputs
        )

    def policy(self, state: PPOState) -> Policy:
        return Policy(
            state.learner.network,
            blocks.observed_space(self.env),
            self.env.action_space,
            normalizer=state.collector.normalizer,
            squashed=self.squash,
            frame_stack=self.frame_stack,
        )

    def _evaluate_changed(
        self, network: Network, collected: Transition, changed: Transition
    ) -> blocks.Judged:
        """A changed rollout's values and log-probabilities, with a final value at every step."""

        def evaluate(steps: Transition) -> blocks.Judged:
            # As if each step were cut off, so that no step need lead to the one after it.
            cut_off = steps._replace(truncated=jnp.ones_like(steps.truncated))
            return blocks.judge(network, self.env.action_space, cut_off)._replace(transition=steps)

        rollout = blocks.with_memories(network, collected, changed)
        return blocks.map_in_chunks(evaluate, rollout, self.num_minibatches)


def adam(lr: Any) -> optax.GradientTransformation:
    return optax.adam(lr, eps=1e-5)


def clipped_surrogate_loss(
    ratio: Float[Array, "*sample"],
    advantage: Float[Array, "*sample"],
    clip_eps: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`−mean(min(r·A, clip(r, 1 − ε, 1 + ε)·A))`"""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return -jnp.mean(weight * jnp.minimum(ratio * advantage, clipped * advantage))


def drift_loss(
    log_ratio: Float[Array, "*sample"],
    advantage: Float[Array, "*sample"],
    alpha: Float[ArrayLike, ""],
    beta: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`−mean(r·A − relu(x − c·tanh(x/c)))` (Lu et al. 2022).

    Where `A ≥ 0`, `x = (r − 1)·A` and `c = α`. Elsewhere, `x = A·log r` and `c = β`.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio, good = jnp.exp(log_ratio), advantage >= 0
    gain, scale = jnp.where(good, ratio - 1, log_ratio) * advantage, jnp.where(good, alpha, beta)
    drift = jax.nn.relu(gain - scale * jnp.tanh(gain / scale))
    return -jnp.mean(weight * (ratio * advantage - drift))


def clipped_value_loss(
    value: Float[Array, "*sample"],
    old_value: Float[Array, "*sample"],
    target: Float[Array, "*sample"],
    clip_eps: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`½·mean(max((V − target)², (clip(V, V_old − ε, V_old + ε) − target)²))`"""
    chex.assert_equal_shape([value, old_value, target])
    clipped = jnp.clip(value, old_value - clip_eps, old_value + clip_eps)
    error = jnp.maximum((value - target) ** 2, (clipped - target) ** 2)
    return 0.5 * jnp.mean(weight * error)


def adapt_rate(
    learner: blocks.Learner,
    lr: Float[ArrayLike, ""],
    metrics: Metrics,
    target_kl: Float[ArrayLike, ""] | None,
) -> tuple[blocks.Learner, Float[Array, ""]]:
    """The learner with its next rate, and that rate, which stays within [1e-5, 1e-2].

    It falls by a factor of 1.5 where the `approx_kl` of the `metrics` is above twice its target,
    which is usually 0.01, and rises by as much where that is below half of it.
    """
    assert learner.rate_multiple is not None
    kl, target = metrics["approx_kl"], 0.01 if target_kl is None else target_kl
    # Before an iteration's first update the policy has not moved, and the KL is only rounding.
    too_slow = (kl > 1e-7) & (kl < target / 2)
    factor = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(too_slow, 1.5, 1))
    rate = jnp.clip(lr * learner.rate_multiple * factor, 1e-5, 1e-2)
    return dataclasses.replace(learner, rate_multiple=jnp.float32(rate / lr)), rate
