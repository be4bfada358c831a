"""PPO's quantities, as pairs of (eqxrl, Linen)."""

import dataclasses
from typing import Any
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from algorithms.linen_envs import Normalized
from algorithms.parity.weights import change, jitter, linen_params
from algorithms.ppo import linen
from eqxrl import PPO, blocks

Pairs = dict[str, tuple[Any, Any]]


def compare(agent: PPO, config: dict[str, Any], key: PRNGKeyArray) -> Pairs:
    config = {**linen.DEFAULTS, **config}
    init_key, jitter_key, move_key, collect_key, shuffle_key = jax.random.split(key, 5)
    state = agent.init(init_key)
    network = jitter(state.learner.network, jitter_key, 0.03)
    state = eqx.tree_at(lambda state: state.learner.network, state, network)
    collector, judged, _ = agent.collect_rollout(network, state.collector, collect_key)
    rollout, batch = judged.transition, agent.compute_advantages(network, collector, judged)

    space, params = linen.create_env(config).action_space, linen_params(network.unpack())
    theirs = linen.create_train_state(config, space, rollout.obs[0, 0], key).replace(params=params)
    pi, value = theirs.apply_fn(params, rollout.obs)
    log_prob = pi.log_prob(rollout.action)
    steps = linen.Transition(
        rollout.obs, rollout.action, log_prob, value, rollout.reward, rollout.ended
    )
    last_value = theirs.apply_fn(params, collector.obs)[1]
    advantage = linen.compute_advantages(config, steps, last_value)
    samples = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:]), (steps, advantage, advantage + value)
    )

    # Away from the weights that acted, both clips are at work.
    moved = jitter(network, move_key, 8 / len(network.unpack().critic.layers[0].bias)).unpack()
    loss, grads = eqx.filter_value_and_grad(lambda net: agent.compute_loss(net, batch, key)[0])(
        moved
    )
    their_loss, their_grads = jax.value_and_grad(linen.loss_fn)(
        linen_params(moved), config, theirs.apply_fn, samples
    )

    sizes = (agent.steps_per_iteration, config["NUM_MINIBATCHES"], config["UPDATE_EPOCHS"])
    indices = blocks.minibatch_indices(shuffle_key, *sizes)
    minibatches = jax.tree.map(lambda x: x[indices], samples)

    def learn(learners: Any, iteration: Array) -> Any:
        ours, _ = agent.run_updates(learners[0], network, batch, indices, iteration, key)
        theirs, _ = jax.lax.scan(
            lambda *x: linen.learn_minibatch(config, *x), learners[1], minibatches
        )
        return (ours, theirs), None

    (ours, theirs), _ = jax.lax.scan(learn, (state.learner, theirs), jnp.arange(2))
    learned = linen_params(ours.network.unpack())
    return {
        "log-probabilities": (batch.log_prob, log_prob.ravel()),
        "values": (batch.value, value.ravel()),
        "advantages": (batch.advantage, advantage.ravel()),
        "loss": (loss, their_loss),
        "gradients": (linen_params(grads), their_grads),
        "weight changes": (change(learned, params), change(theirs.params, params)),
        **(_compare_normalization(agent, config, key) if config["NORMALIZE_ENV"] else {}),
    }


def _compare_normalization(agent: PPO, config: dict[str, Any], key: PRNGKeyArray) -> Pairs:
    """With no torque the actions do not matter, so a raw agent sees the same episodes."""
    agent = dataclasses.replace(agent, env=agent.env.with_params(max_torque=0))
    raw_agent = dataclasses.replace(agent, normalize_obs=False, normalize_reward=False)
    ours, raw = _rollout_learned_from(agent, key), _rollout_learned_from(raw_agent, key)
    env = Normalized(_Recording(raw), config["GAMMA"], prior=0.0)  # eqxrl has none

    def step(state: Any, _: None) -> Any:
        obs, state, reward, *_unused = env.step(key, state, jnp.zeros(()))
        return state, (obs, reward)

    obs, reward = jax.lax.scan(step, env.reset(key)[1], length=agent.num_steps - 1)[1]
    return {
        "normalised observations": (ours.obs[1:], obs),
        "normalised rewards": (ours.reward[:-1], reward),
    }


def _rollout_learned_from(agent: PPO, key: PRNGKeyArray) -> blocks.Transition:
    """The transitions that one real iteration computes its advantages from."""
    with mock.patch.object(
        PPO, "compute_advantages", autospec=True, side_effect=PPO.compute_advantages
    ) as compute_advantages:
        agent.step(agent.init(key), jnp.int32(0), key)
    *_, judged, _ = compute_advantages.call_args.args
    return judged.transition


class _Recording:
    """Plays a rollout back as a vectorised env."""

    action_space = None

    def __init__(self, rollout: blocks.Transition) -> None:
        self.rollout = rollout

    def reset(self, key: PRNGKeyArray) -> Any:
        return self.rollout.obs[0], 0

    def step(self, key: PRNGKeyArray, time: Array, action: Array) -> Any:
        obs, _, reward, *_ = self.rollout
        return obs[time + 1], time + 1, reward[time], self.rollout.ended[time], {}
