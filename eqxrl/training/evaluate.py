"""`evaluate`: the returns of whole episodes of a policy, on an env in JAX or in Python."""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import in_any_run
from eqxrl.blocks.minibatches import take
from eqxrl.envs.base import AbstractEnv, reset_env
from eqxrl.envs.check import check_categories
from eqxrl.envs.guard import guarded_step, is_finite, or_outside_space, too_many_invalid
from eqxrl.envs.host.base import AbstractHostedEnv, as_in_format_2
from eqxrl.envs.host.callbacks import (
    Handle,
    close_envs,
    draw_seed,
    open_envs,
    raising_env_errors,
    step_envs,
)
from eqxrl.envs.registry import EnvLike, make_env
from eqxrl.envs.spaces import (
    Box,
    Discrete,
    Space,
    describe_space,
    is_mask,
    map_spaces,
    spaces_by_path,
)
from eqxrl.envs.teams import AGENT_INDEX, Team, num_agents_of, observed_space, team_reward
from eqxrl.errors import InputError
from eqxrl.policy import Policy, check_observation, flat_action, team_memory, with_entries
from eqxrl.settings import INT32_MAX, AbstractOptions, setting, show
from eqxrl.training.train import check_key
from eqxrl.trees import Packed, cast_like, for_jit, select

Info = dict[str, Float[Array, "*episode"]]

# A copy of a Python env is costly, so each plays several episodes in turn.
_HOSTED_COPIES = 8
_MOST_BAD_STARTS_IN_A_ROW = 100


class EvaluationOptions(AbstractOptions):
    episodes: int = setting(128, "Episodes to play.", at_least=1, at_most=10**6)
    max_steps: int = setting(
        100_000, "Cut off an episode after this many steps.", at_least=1, at_most=INT32_MAX
    )


def evaluate(
    policy: Policy,
    env: EnvLike,
    key: PRNGKeyArray,
    episodes: int = 128,
    *,
    greedy: bool = True,
    max_steps: int = 100_000,
) -> Float[Array, " episode"]:
    """Play whole episodes, and return the undiscounted return of each. Pure, like `train`.

    ```python
    returns = eqxrl.evaluate(policy, "CartPole-v1", jax.random.key(0), episodes=32)
    print(returns.mean())
    ```

    Args:
        policy: One policy. For a batch of policies, `jax.vmap` this function.
        env: Anything that `make_env` takes.
        key: The source of the episodes' randomness.
        episodes: How many episodes to play. Each has its own reset, so that short episodes are
            not counted more often than long ones.
        greedy: Take the best action; otherwise explore as in training.
        max_steps: Cut off an episode after this many steps. Outside `jit` and `vmap`, a warning
            reports such episodes, and steps or resets that gave NaN or infinity. If most episodes
            end in such a step, all returns are NaN.
    """
    options = EvaluationOptions(episodes, max_steps)
    return checked_play(policy, env, key, options, greedy=greedy, with_info=False).returns


def checked_play(
    policy: Policy,
    env: EnvLike,
    key: PRNGKeyArray,
    options: EvaluationOptions,
    *,
    greedy: bool,
    with_info: bool,
) -> "Played":
    env, episodes, max_steps = checked_env(policy, env, key), options.episodes, options.max_steps
    check_categories(env)
    with raising_env_errors():
        played = play(policy, for_jit(env), key, episodes, greedy, max_steps, with_info)
        if not isinstance(played.returns, Tracer):
            for line in jax.device_get(played.faults).describe(env.name).values():
                logging.getLogger("eqxrl").warning(line)
    return played


def checked_env(policy: Policy, env: EnvLike, key: PRNGKeyArray) -> AbstractEnv:
    """The env, once it is known that the policy can play it."""
    if not isinstance(policy, Policy):
        raise InputError(f"policy={show(policy)}: must be an eqxrl.Policy, such as result.policy.")
    check_key(key)
    env = make_env(env)
    is_masked = isinstance(env, AbstractHostedEnv) and env.spaces.masked
    if is_masked and not any(map(is_mask, spaces_by_path(policy.observation_space))):
        env = as_in_format_2(env)  # its mask may have been ignored when the policy was trained
    observed = with_entries(policy, observed_space(env))
    check_observation(policy, observed)
    shown = spaces_by_path(observed)
    index = spaces_by_path(policy.observation_space).get(AGENT_INDEX)
    if isinstance(index, Discrete) and (size := num_agents_of(env)) not in (None, index.n):
        raise InputError(
            f"env={env.name}: it has num_agents={size}, and the policy knows {index.n} indices."
        )
    pairs = [("actions", env.action_space, policy.action_space)] + [
        ("observations", shown[path], space)
        for path, space in spaces_by_path(policy.observation_space).items()
    ]
    for name, found, trained in pairs:
        is_rounded = name == "observations" and found.dtype.kind == "f" != trained.dtype.kind
        if (policy._hosted and is_rounded) or _without_bounds(found) != _without_bounds(trained):
            found, trained = (describe_space(space, bounds=False) for space in (found, trained))
            raise InputError(
                f"env={env.name}: its {name} are {found}, and the policy's are {trained}."
            )
    return env


def _without_bounds(space: PyTree[Space]) -> PyTree:
    """A box may have other bounds than in training: that is a fair test."""
    return map_spaces(lambda part: part.shape if isinstance(part, Box) else part, space)


class EvaluationFaults(NamedTuple):
    """What kept an evaluation's episodes from being played whole.

    Attributes:
        cut: Episodes that had not ended at the limit of steps.
        invalid: Episodes that an invalid step ended.
        replaced: Episodes whose start was not finite, and which took another's.
    """

    cut: Int[Array, "*batch"]
    invalid: Int[Array, "*batch"]
    replaced: Int[Array, "*batch"]
    episodes: Int[Array, "*batch"]
    longest: Int[Array, "*batch"]

    def counts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("episodes", "cut", "invalid", "replaced")}

    def describe(self, env: str) -> dict[str, str]:
        """A sentence for each kind, over all the runs of a batch."""
        cut, invalid, replaced, episodes = (float(each.sum()) for each in self[:4])
        among = f"of {episodes:,.0f} evaluation episodes on {env}"
        lines = {}
        if cut:
            lines["cut"] = (
                f"{cut:,.0f} {among} were cut off after {self.longest.max():,} steps, so their "
                "returns are partial. To play longer, give `evaluate` a higher max_steps."
            )
        if invalid:
            lines["invalid"] = (
                f"{invalid:,.0f} {among} ended where it gave NaN or infinity, so their returns "
                "are partial. A policy with more than half of such episodes has no score."
            )
        if replaced:
            lines["replaced"] = (
                f"{replaced:,.0f} {among} began with NaN or infinity, and took another's start."
            )
        return lines


class Played(NamedTuple):
    """`info` has the mean of each scalar in the env's, at the episodes' last steps."""

    returns: Float[Array, " episode"]
    faults: EvaluationFaults
    info: dict[str, Float[Array, ""]]


@functools.partial(jax.jit, static_argnames=("episodes", "greedy", "max_steps", "with_info"))
def play(
    policy: Policy,
    packed_env: Packed,
    key: PRNGKeyArray,
    episodes: int,
    greedy: bool,
    max_steps: int,
    with_info: bool,
) -> Played:
    """`evaluate` without its checks and warnings. A Python env's `info` costs a trial episode."""
    env = packed_env.unpack()
    if isinstance(env, AbstractHostedEnv):
        return _play_hosted(policy, env, key, episodes, greedy, max_steps, with_info)

    def play_episode(start: EpisodeState, key: PRNGKeyArray) -> tuple[EpisodeState, Info]:
        @functools.partial(jax.jit, inline=True)  # so that the names in `info` cost no second trace
        def step(now: EpisodeState) -> tuple[EpisodeState, Info]:
            after, info = play_step(policy, env, now, key, greedy)
            return after, info if with_info else {}

        return jax.lax.while_loop(
            lambda at: ~at[0].ended & (at[0].time < max_steps),
            lambda at: step(at[0]),
            (start, {name: jnp.float32(jnp.nan) for name in step.eval_shape(start)[1]}),
        )

    reset_keys, play_keys = jax.vmap(jax.random.split, out_axes=1)(jax.random.split(key, episodes))
    drawn = jax.vmap(lambda key: EpisodeState.start(policy, env, key))(reset_keys)
    starts = take(drawn, _finite_starts(drawn.invalid))
    last, info = jax.vmap(play_episode)(starts, play_keys)
    invalid, replaced = last.invalid.sum(), drawn.invalid.sum() - starts.invalid.sum()
    cut = jnp.sum(~last.ended)
    faults = EvaluationFaults(cut, invalid, replaced, jnp.int32(episodes), last.time.max())
    return _played(last.total, faults, info, last.invalid)


class EpisodeState(NamedTuple):
    """An episode in progress. `total` is its return so far."""

    time: Int[Array, ""]
    obs: PyTree[Array]
    state: PyTree[Array]
    memory: PyTree[Array]
    total: Float[Array, ""]
    ended: Bool[Array, ""]
    invalid: Bool[Array, ""]

    @staticmethod
    def start(policy: Policy, env: AbstractEnv, key: PRNGKeyArray) -> "EpisodeState":
        obs, state = reset_env(env, key)
        memory = team_memory(policy, Team.of(env))
        invalid = or_outside_space(env, obs, ~is_finite(obs))
        total = jnp.where(invalid, jnp.nan, jnp.float32(0))  # a bad start has no return
        return EpisodeState(jnp.int32(0), obs, state, memory, total, invalid, invalid)


def play_step(
    policy: Policy, env: AbstractEnv, now: EpisodeState, key: PRNGKeyArray, greedy: bool
) -> tuple[EpisodeState, Info]:
    action_key, step_key = jax.random.split(jax.random.fold_in(key, now.time))
    action_key = None if greedy else action_key
    action, memory = flat_action(policy, now.obs, now.memory, action_key, Team.of(env))
    step = guarded_step(env, now.state, _within_bounds(env, action), step_key)
    total, ended = now.total + team_reward(env, step.reward), step.terminated | step.truncated
    after = EpisodeState(now.time + 1, step.obs, step.state, memory, total, ended, step.invalid)
    return cast_like(after, now), step.info


def _played(
    returns: Float[Array, " episode"],
    faults: EvaluationFaults,
    info: Info,
    left_out: Bool[Array, " episode"],
) -> Played:
    """If most episodes ended in an invalid step, the policy has no score."""
    has_no_score = too_many_invalid(faults.invalid, len(returns))
    means = {x: jnp.nanmean(jnp.where(left_out | has_no_score, jnp.nan, info[x])) for x in info}
    return Played(jnp.where(has_no_score, jnp.nan, returns), faults, means)


def _finite_starts(bad: Bool[Array, " episode"]) -> Int[Array, " episode"]:
    """The index of the start that each episode takes. Bad starts take the finite ones in turn."""
    finite = jnp.flatnonzero(~bad, size=len(bad))
    turn = jnp.cumsum(bad) % jnp.maximum(jnp.sum(~bad), 1)
    return jnp.where(bad, finite[turn], jnp.arange(len(bad)))


def _within_bounds(env: AbstractEnv, action: PyTree[Array]) -> PyTree[Array]:
    """The env's bounds may be narrower than those that the policy was trained with."""

    def clip(space: Space, part: Array) -> Array:
        return jnp.clip(part, space.low, space.high) if isinstance(space, Box) else part

    return map_spaces(clip, env.action_space, action)


# Python envs


class _Outcomes(NamedTuple):
    """How each episode went."""

    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]
    cut: Bool[Array, " episode"]
    invalid: Bool[Array, " episode"]
    replaced: Bool[Array, " episode"]
    info: Info


class _HostedCarry(NamedTuple):
    """The loop over a Python env's copies.

    Attributes:
        episode: Which one each copy is playing. A copy's episodes are fixed ahead, or short ones
            would be favoured.
        tries: The bad starts that this episode has had.
    """

    time: Int[Array, ""]
    handle: Handle
    obs: PyTree[Array]
    memory: PyTree[Array]
    episode: Int[Array, " env"]
    total: Float[Array, " env"]
    length: Int[Array, " env"]
    bad_start: Bool[Array, " env"]
    tries: Int[Array, " env"]
    outcomes: _Outcomes


def _play_hosted(
    policy: Policy,
    env: AbstractHostedEnv,
    key: PRNGKeyArray,
    episodes: int,
    greedy: bool,
    max_steps: int,
    with_info: bool,
) -> Played:
    copies = min(episodes, _HOSTED_COPIES)
    env_key, play_key = jax.random.split(key)
    blank, seed = blank_memory(policy, env, copies), draw_seed(env_key)

    def step(now: _HostedCarry) -> _HostedCarry:
        key = None if greedy else jax.random.fold_in(play_key, now.time)
        action, memory = act_in_batch(policy, env, now.obs, now.memory, key)
        cut = now.length + 1 >= max_steps
        handle, step = step_envs(env, now.handle, action, seed, logged=with_info, cut=cut)
        again = step.skipped | now.bad_start & (now.tries < _MOST_BAD_STARTS_IN_A_ROW)
        finished = step.over & ~again
        total, length = jnp.where(now.bad_start, jnp.nan, now.total + step.score), now.length + 1
        replaced = (now.tries > 0) & ~now.bad_start
        entry = _Outcomes(total, length, step.cut, step.invalid, replaced, step.info)
        place = jnp.where(finished, now.episode, episodes)
        after = _HostedCarry(
            time=now.time + 1,
            handle=handle,
            obs=step.obs,
            memory=jax.vmap(select)(step.terminated | step.truncated, blank, memory),
            episode=jnp.minimum(now.episode + copies * finished, episodes),
            total=jnp.where(step.over, 0, total),
            length=jnp.where(step.over, 0, length),
            bad_start=step.bad_start,
            tries=jnp.where(finished, 0, now.tries + now.bad_start),
            outcomes=jax.tree.map(
                lambda all, x: all.at[place].set(x, mode="drop"), now.outcomes, entry
            ),
        )
        return cast_like(after, now)

    handle, obs, bad_start = open_envs(env, env_key, copies, logged=with_info)
    counts, flags = jnp.zeros(copies, jnp.int32), jnp.zeros(episodes, bool)
    zeros, names = flags.astype(jnp.float32), env.info_names if with_info else ()
    info = dict.fromkeys(names, zeros)
    outcomes = _Outcomes(zeros, flags.astype(jnp.int32), flags, flags, flags, info)
    progress = (jnp.arange(copies), counts.astype(jnp.float32), counts, bad_start, counts)
    start = _HostedCarry(jnp.int32(0), handle, obs, blank, *progress, outcomes)
    # Under `vmap` all runs step together, since a step of the envs cannot be taken back.
    last = jax.lax.while_loop(lambda now: in_any_run((now.episode < episodes).any()), step, start)
    close_envs(last.handle)

    returns, lengths, cut, invalid, replaced, info = last.outcomes
    sums = (cut.sum(), invalid.sum(), replaced.sum())
    faults = EvaluationFaults(*sums, jnp.int32(episodes), lengths.max())
    # An episode that was cut off gives no `info`, and a mean of the rest would favour short ones.
    return _played(returns, faults, info, invalid | cut.any())


def act_in_batch(
    policy: Policy, env: AbstractHostedEnv, obs: PyTree, memory: PyTree, key: PRNGKeyArray | None
) -> tuple[PyTree[Array], PyTree[Array]]:
    """An action for each copy, within this env's bounds. Without a key, the greedy one."""
    keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(obs)[0]))
    act = functools.partial(flat_action, policy, team=Team.of(env))
    action, memory = jax.vmap(act)(obs, memory, keys)
    return _within_bounds(env, action), memory


def blank_memory(policy: Policy, env: AbstractEnv, copies: int) -> PyTree[Array]:
    return jax.tree.map(lambda x: jnp.repeat(x[None], copies, 0), team_memory(policy, Team.of(env)))
