"""DQN's quantities, as pairs of (eqxrl, Linen)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from algorithms.dqn import linen
from algorithms.parity.weights import change, linen_params
from eqxrl import DQN, blocks
from eqxrl.agents.off_policy import VectorStep


def compare(agent: DQN, config: dict[str, Any], key: PRNGKeyArray) -> dict[str, tuple[Any, Any]]:
    """The reference keeps its own schedule of updates and syncs, on eqxrl's replayed batches."""
    config = {**linen.DEFAULTS, **config}
    state = agent.init(key)
    start = linen_params(state.learner.network.unpack())
    theirs = linen.create_train_state(config, agent.env.action_space, state.collector.obs[0], key)
    theirs = theirs.replace(params=start, target_params=start)

    def vector_step(carry: Any, due: VectorStep) -> Any:
        state, theirs, timesteps = carry
        state, _ = agent.vector_step(state, due)

        def sample(index: int) -> linen.Transition:
            return _as_linen(state.replay.take(due.indices[index]))

        theirs, _ = linen.learn_and_sync(config, theirs, timesteps, sample)
        epsilons = (due.plan.epsilon, linen.exploration_rate(config, timesteps))
        return (state, theirs, timesteps + config["NUM_ENVS"]), epsilons

    def iterate(carry: Any, iteration: Array) -> Any:
        steps = agent.plan_iteration(carry[0], iteration, jax.random.fold_in(key, iteration))
        return jax.lax.scan(vector_step, carry, steps)

    carry = (state, theirs, jnp.int32(0))
    (state, theirs, _), epsilons = jax.lax.scan(iterate, carry, jnp.arange(agent.iterations))
    network, target = state.learner.network.unpack(), state.target_network.unpack()
    params, target_params = linen_params(network), linen_params(target)

    batch, copied = state.replay.slots, theirs.replace(target_params=target_params)
    whole = blocks.ReplayBatch(*batch._replace(terminated=batch.ended), discount=agent.gamma)
    loss, grads = eqx.filter_value_and_grad(
        lambda net: agent.compute_loss(net, target, whole, key)[0]
    )(network)
    their_loss, their_grads = jax.value_and_grad(linen.loss_fn)(
        params, config, copied, _as_linen(batch)
    )
    return {
        "exploration rates": epsilons,
        "Q-values": (jax.vmap(network)(batch.obs), theirs.apply_fn(params, batch.obs)),
        "loss": (loss, their_loss),
        "gradients": (linen_params(grads), their_grads),
        "weight changes": (change(params, start), change(theirs.params, start)),
        "target changes": (change(target_params, start), change(theirs.target_params, start)),
    }


def _as_linen(batch: blocks.Transition) -> linen.Transition:
    return linen.Transition(batch.obs, batch.action, batch.reward, batch.ended, batch.next_obs)
