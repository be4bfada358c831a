"""Score a policy on a Python env. A copy is costly, so each plays several episodes in turn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import in_any_lane
from eqxrl.envs.hosted.calls import close_envs, draw_entropy, open_envs, step_envs
from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.hosted.tickets import Ticket
from eqxrl.envs.spaces import Box
from eqxrl.policy import Policy, flat_action
from eqxrl.trees import cast_like, select

_COPIES = 8
_MOST_BAD_STARTS_IN_A_ROW = 100


class Record(NamedTuple):
    """How each episode went."""

    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]
    cut: Bool[Array, " episode"]
    invalid: Bool[Array, " episode"]
    replaced: Bool[Array, " episode"]


class _Table(NamedTuple):
    """A copy's episodes are fixed ahead, or short ones would be favoured."""

    time: Int[Array, ""]
    ticket: Ticket
    obs: PyTree[Array]
    memory: PyTree[Array]
    episode: Int[Array, " env"]
    total: Float[Array, " env"]
    length: Int[Array, " env"]
    bad_start: Bool[Array, " env"]
    tries: Int[Array, " env"]
    record: Record


def act(
    policy: Policy, env: AbstractHostedEnv, obs: PyTree, memory: PyTree, key: PRNGKeyArray | None
) -> tuple[Array, PyTree[Array]]:
    """An action for each copy, within this env's bounds. Without a key, the greedy one."""
    keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(obs)[0]))
    action, memory = jax.vmap(flat_action, (None, 0, 0, 0))(policy, obs, memory, keys)
    if isinstance(space := env.action_space, Box):
        action = jnp.clip(action, space.low, space.high)
    return action, memory


def blank_memory(policy: Policy, copies: int) -> PyTree[Array]:
    return jax.tree.map(lambda x: jnp.repeat(x[None], copies, 0), policy.initial_memory())


def play_hosted(
    policy: Policy,
    env: AbstractHostedEnv,
    key: PRNGKeyArray,
    episodes: int,
    greedy: bool,
    max_steps: int,
) -> Record:
    copies = min(episodes, _COPIES)
    env_key, play_key = jax.random.split(key)
    blank, entropy = blank_memory(policy, copies), draw_entropy(env_key)

    def step(now: _Table) -> _Table:
        key = None if greedy else jax.random.fold_in(play_key, now.time)
        action, memory = act(policy, env, now.obs, now.memory, key)
        cut = now.length + 1 >= max_steps
        ticket, step = step_envs(env, now.ticket, action, entropy, logged=False, cut=cut)
        again = step.skipped | now.bad_start & (now.tries < _MOST_BAD_STARTS_IN_A_ROW)
        finished = step.over & ~again
        total, length = jnp.where(now.bad_start, jnp.nan, now.total + step.score), now.length + 1
        entry = Record(total, length, step.cut, step.invalid, (now.tries > 0) & ~now.bad_start)
        place = jnp.where(finished, now.episode, episodes)
        after = _Table(
            time=now.time + 1,
            ticket=ticket,
            obs=step.obs,
            memory=jax.vmap(select)(step.terminated | step.truncated, blank, memory),
            episode=jnp.minimum(now.episode + copies * finished, episodes),
            total=jnp.where(step.over, 0, total),
            length=jnp.where(step.over, 0, length),
            bad_start=step.bad_start,
            tries=jnp.where(finished, 0, now.tries + now.bad_start),
            record=jax.tree.map(
                lambda all, x: all.at[place].set(x, mode="drop"), now.record, entry
            ),
        )
        return cast_like(after, now)

    ticket, obs, bad_start = open_envs(env, env_key, copies, logged=False)
    counts, flags = jnp.zeros(copies, jnp.int32), jnp.zeros(episodes, bool)
    record = Record(flags.astype(jnp.float32), flags.astype(jnp.int32), flags, flags, flags)
    progress = (jnp.arange(copies), counts.astype(jnp.float32), counts, bad_start, counts)
    start = _Table(jnp.int32(0), ticket, obs, blank, *progress, record)
    # Under `vmap` all lanes go on together, since a step of the envs cannot be taken back.
    last = jax.lax.while_loop(lambda now: in_any_lane((now.episode < episodes).any()), step, start)
    close_envs(last.ticket)
    return last.record
