"""A trained network with all that it needs in order to act."""

import copy
import functools
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import (
    action_scores,
    draw_exploration,
    epsilon_greedy,
    greedy,
    mask_distribution,
    squash_action,
    to_env_action,
)
from eqxrl.blocks.apply import (
    Network,
    after_action,
    forward,
    in_inference,
    initial_memory,
    keys_for,
    module_of,
    self_contained,
)
from eqxrl.blocks.frames import pushed, restarted, stacked_space
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.blocks.restricted import unrestricted
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.conforming import conformed
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.spaces import (
    MASK,
    STATE,
    ActionLayout,
    Discrete,
    Entries,
    Space,
    blanked,
    describe_space,
    is_mask,
    map_spaces,
    needed_spaces,
    resolve,
    spaces_by_path,
)
from eqxrl.envs.teams import AGENT_INDEX, ALIVE, Team, entries_of
from eqxrl.errors import InputError
from eqxrl.nn.base import is_default
from eqxrl.settings import show
from eqxrl.trees import Packed, leaves_by_path, select, shape_mismatch

Keys = tuple[str, ...]
"""The keys that lead to a leaf. A joined path will not do, since a key may hold a slash."""


class Policy(eqx.Module):
    """A trained policy: a function from one raw observation to one action for the env.

    ```python
    policy = eqxrl.train(eqxrl.PPO("CartPole-v1"), jax.random.key(0)).policy
    action, memory = policy([0.0, 0.0, 0.1, 0.0])  # greedy
    action, memory = policy([0.0, 0.1, 0.1, 0.0], memory, key=jax.random.key(1))  # exploring
    ```

    An observation may come in any container that training accepted, with its entries in any order.
    For a policy trained on a Python env, it is cast to the declared dtypes. A discrete value
    outside its space is refused, unless it is traced. If the env gives its action mask through
    `info` or `action_masks()`, call `policy({"obs": obs, "action_mask": mask})`.

    The action has the structure and shapes of the env's own space, such as a tuple for a `Tuple`.

    Args:
        network: Maps an observation to a distrax distribution, to Q-values or to a continuous
            action, alone or as the first entry of a tuple. It may be recurrent. It is put in
            `eqx.nn.inference_mode`, and is given a key only while the policy explores.
        observation_space: The env's observation space.
        action_space: The env's action space. Continuous actions are offsets from its midpoint.
        normalizer: The statistics that observations were standardised by, if any.
        exploration: When the policy is given a key, the probability of a random action (for
            Q-values), or the standard deviation of the noise on a continuous action.
        squashed: Continuous actions are instead in [-1, 1], which is mapped to the env's bounds.
            Samples from a distribution first pass through `tanh`.
        actor_obs: The entries of a dict observation that it acts on, if not those that the network
            was built to read. It needs no others, and the network sees zeros in their place.
        frame_stack: How many of the latest observations the network takes. The policy is given
            one at a time, and keeps the others in its memory.
        categorical: If the network returns a row for each action, whether it holds the logits of
            evenly spaced returns, as in C51, rather than quantiles.
    """

    _network: Packed
    _observation_keys: tuple[Keys, ...] = eqx.field(static=True)
    _observation_spaces: tuple[Space, ...]
    _actor_obs: tuple[str, ...] | None = eqx.field(static=True)
    action_space: PyTree[Space]
    normalizer: ObservationNormalizer
    exploration: Float[Array, "..."]
    squashed: bool = eqx.field(static=True)
    frame_stack: int = eqx.field(static=True)
    categorical: bool = eqx.field(static=True)
    _action_layout: ActionLayout | None = eqx.field(static=True)
    _hosted: bool = eqx.field(static=True)

    def __init__(
        self,
        network: Network,
        observation_space: PyTree[Space],
        action_space: PyTree[Space],
        *,
        normalizer: ObservationNormalizer | None = None,
        exploration: Float[ArrayLike, ""] = 0.0,
        squashed: bool = False,
        actor_obs: Entries = None,
        frame_stack: int = 1,
        categorical: bool = False,
    ) -> None:
        spaces = spaces_by_path(observation_space)
        network, entries = unrestricted(self_contained(module_of(network)))
        if entries is None and is_default(network):
            entries = dict(network.architecture).get("actor_obs")
        self._network = Packed(in_inference(network))
        self._actor_obs = resolve("actor_obs", actor_obs, spaces) if actor_obs else entries
        self._observation_keys = _keys_of(observation_space)
        self._observation_spaces = tuple(spaces.values())
        self.action_space, self.frame_stack = action_space, frame_stack
        self.categorical, self._action_layout, self._hosted = categorical, None, False
        self.normalizer = normalizer or ObservationNormalizer(observation_space, enabled=False)
        self.exploration, self.squashed = jnp.asarray(exploration, jnp.float32), squashed

    def __hash__(self) -> int:
        """By identity, since `jax.jit(policy)` needs a hash and arrays have none."""
        return id(self)

    def __repr__(self) -> str:
        batch = getattr(self.exploration, "shape", ())
        count = sum(map(np.size, jax.tree.leaves(self._network))) // math.prod(batch)
        network = f"{type(self.network).__name__} of {count:,} numbers"
        seen = {path: x.shape for path, x in spaces_by_path(self.observation_space).items()}
        actions = describe_space(self.action_space, bounds=False)
        batched = f", batch={batch}" if batch else ""
        return f"Policy({network}, obs={seen.get('', seen)}, actions={actions}{batched})"

    @property
    def _observation_paths(self) -> tuple[str, ...]:
        return tuple("/".join(keys) for keys in self._observation_keys)

    @property
    def network(self) -> Any:
        """The bare module. It neither standardises observations nor hides entries of them."""
        return self._network.unpack()

    @property
    def observation_space(self) -> PyTree[Space]:
        """The observation space. For a dict, the space of each entry that is needed, by path."""
        spaces = needed_spaces(trained_spaces(self), self._actor_obs)
        return spaces[""] if self._observation_paths == ("",) else spaces

    def __call__(
        self,
        obs: PyTree[ArrayLike],
        memory: PyTree = None,
        *,
        key: PRNGKeyArray | None = None,
        agent: Int[ArrayLike, ""] | None = None,
    ) -> tuple[Any, PyTree]:
        """The action and the next memory. Greedy without a key, exploring with one.

        Pass no memory at an episode's start, and then the one from the previous call. The action
        is made of NumPy arrays if the policy was trained on a Python env or the observation holds
        no JAX array. Otherwise, and always under `jax.jit` or `jax.vmap`, it is made of JAX arrays.

        A team's policy takes the observations of all agents, with their leading axis. With
        `agent`, an index, it takes that agent's own observation and memory, and acts for it alone.
        """
        team, given = _team_observed(self, obs if agent is None else _of_agent(self, obs, agent))
        action, memory = flat_action(self, given, memory, key, team)
        layout = self._action_layout or ActionLayout.like(action)
        lay_out = jax.vmap(layout) if team and self._action_layout else layout
        is_traced = any(isinstance(part, Tracer) for part in jax.tree.leaves(action))
        if is_traced or (not self._hosted and _holds_jax_arrays(obs)):
            return lay_out(action), memory
        return layout.to_numpy(lay_out(jax.tree.map(np.asarray, action))), memory

    def initial_memory(self) -> PyTree:
        """The memory at an episode's start: `None`, unless it is recurrent or stacks frames."""
        memory = initial_memory(self.network)
        if self.frame_stack == 1:
            return memory
        frames = []
        for path, space in network_spaces(self).items():
            is_scaled = self.normalizer.moments[self._observation_paths.index(path)] is not None
            frames.append(jnp.zeros(space.shape, jnp.float32 if is_scaled else space.dtype))
        return _Stacking(frames, jnp.bool(False), memory)


class _Stacking(NamedTuple):
    """The memory of a policy that stacks frames, which it keeps as the network sees them."""

    frames: list[Array]
    begun: Bool[Array, ""]
    of_network: PyTree[Array]


def flat_action(
    policy: Policy,
    obs: PyTree[ArrayLike],
    memory: PyTree,
    key: PRNGKeyArray | None,
    team: Team | None = None,
) -> tuple[PyTree[Array], PyTree]:
    """A policy's call, but with the action in the shapes of its `action_space`."""
    check_single(policy)
    if team is not None:
        return _act_for_team(policy, team.observe(obs), memory, key, team)
    spaces = nest(policy._observation_keys, policy._observation_spaces)
    obs = with_entries(policy, obs)
    whole = conformed(obs, spaces, policy.action_space, policy._actor_obs, hosted=policy._hosted)
    try:
        return _act(policy, whole, memory, key)
    except (AttributeError, LookupError) as error:
        if len(jax.tree.leaves(obs)) >= len(policy._observation_keys):
            raise
        raise InputError(
            f"Some entries were left out, so the network got a dict, and failed on it ({error!r}). "
            "Give the whole observation, in the env's own class. Unread entries may hold anything."
        ) from error


@functools.partial(jax.jit, static_argnames="team")
def _act_for_team(
    policy: Policy, obs: PyTree[Array], memory: PyTree, key: PRNGKeyArray | None, team: Team
) -> tuple[PyTree[Array], PyTree]:
    keys = None if key is None else jax.random.split(key, team.size)
    act = functools.partial(flat_action, policy)
    return jax.vmap(act)(obs, team_memory(policy, team, memory), keys)


def team_memory(policy: Policy, team: Team | None, memory: PyTree = None) -> PyTree:
    """`memory`, or the initial one. If that is one agent's, each of the team gets a copy."""
    initial = policy.initial_memory()
    memory = initial if memory is None else memory
    if team is None or shape_mismatch(leaves_by_path(memory), leaves_by_path(initial)):
        return memory
    return jax.tree.map(lambda leaf: jnp.repeat(leaf[None], team.size, 0), memory)


def _team_size(policy: Policy) -> int | None:
    index = trained_spaces(policy).get(AGENT_INDEX)
    return index.n if isinstance(index, Discrete) else None


def _team_observed(policy: Policy, obs: PyTree) -> tuple[Team | None, PyTree]:
    """The team whose observation this is, and the observation. That of one agent has its index."""
    if (size := _team_size(policy)) is None or AGENT_INDEX in entries_of(obs):
        return None, obs
    team = Team.observing(trained_spaces(policy), size)
    obs = _all_alive(policy, obs, (size,))
    try:
        team.observe(obs)
    except InputError as error:
        raise InputError(
            f"{error} Stack the agents' arrays, or act for one agent by its index, as in agent=0."
        ) from None
    return team, obs


def _of_agent(policy: Policy, obs: PyTree, agent: Any) -> dict[str, Any]:
    """One agent's observation, with its index."""
    if (size := _team_size(policy)) is None:
        raise InputError(f"agent={show(agent)}: this policy was not trained on a team.")
    if not isinstance(agent, Tracer) and np.asarray(agent).tolist() not in range(size):
        raise InputError(f"agent={show(agent)}: must be an index from 0 to {size - 1}.")
    return _all_alive(policy, obs, ()) | {AGENT_INDEX: agent}


def _all_alive(policy: Policy, obs: PyTree, shape: tuple[int, ...]) -> dict[str, Any]:
    """Unless the observation says otherwise, an agent that is asked to act is alive."""
    alive = {ALIVE: np.ones(shape, bool)} if ALIVE in policy._observation_paths else {}
    return alive | entries_of(obs)


def network_output(
    policy: Policy, obs: PyTree[Array], memory: PyTree, key: PRNGKeyArray | None
) -> Any:
    """What the network gives for an observation of the env, and the policy's next memory."""
    seen = blanked(policy.normalizer(obs), policy._actor_obs)
    if policy.frame_stack == 1:
        return forward(policy._network, seen, memory, key)
    (frames, begun, of_network), (leaves, structure) = memory, jax.tree.flatten(seen)
    frames = select(begun, pushed(list(frames), leaves), restarted(list(frames), leaves))
    output, of_network = forward(policy._network, structure.unflatten(frames), of_network, key)
    return output, _Stacking(frames, jnp.bool(True), of_network)


@jax.jit
def _act(
    policy: Policy, obs: PyTree[Array], memory: PyTree, key: PRNGKeyArray | None
) -> tuple[PyTree[Array], PyTree]:
    check_observation(policy, obs)
    space, initial = policy.action_space, policy.initial_memory()
    if memory is None:
        memory = initial
    elif mismatch := shape_mismatch(leaves_by_path(memory), leaves_by_path(initial)):
        raise InputError(f"The memory does not suit the policy: {mismatch}. A key goes in as key=.")
    output, memory = network_output(policy, obs, memory, keys_for(policy.network, key, ()))
    output = output[0] if isinstance(output, tuple) else output
    if isinstance(output, distrax.Distribution):
        distribution = mask_distribution(output, obs, space)
        action: Any = distribution.mode() if key is None else distribution.sample(seed=key)
        action = squash_action(action) if policy.squashed else action
    elif isinstance(space, Discrete):
        scores = action_scores(output, policy.categorical)
        if key is None:
            action = greedy(scores, obs)
        else:
            action = epsilon_greedy(scores, obs, policy.exploration, draw_exploration(key, ()))
    elif key is None:
        action = output
    else:
        action = output + policy.exploration * jax.random.normal(key, space.shape)
    if isinstance(memory, _Stacking):
        memory = memory._replace(of_network=after_action(policy.network, memory.of_network, action))
    else:
        memory = after_action(policy.network, memory, action)
    action = map_spaces(lambda _, part: jnp.asarray(part), space, action)
    return to_env_action(space, action, squashed=policy.squashed), memory


def check_single(policy: Policy) -> None:
    """Refuse the batch of policies that a vmapped `train` returns."""
    if policy.exploration.ndim:
        raise InputError(
            f"This is a batch of policies, of shape {policy.exploration.shape}. Use it under "
            "jax.vmap, or take one with jax.tree.map(lambda leaf: leaf[0], policy)."
        )


def with_entries(policy: Policy, obs: PyTree) -> PyTree:
    """A bare array, or its space, stands for `state` where the actor reads nothing else."""
    is_bare = eqx.is_array_like(obs) or isinstance(obs, list | Space)
    reads_state = list(spaces_by_path(policy.observation_space)) == [STATE]
    return {STATE: obs} if is_bare and reads_state else obs


def check_observation(policy: Policy, obs: PyTree) -> None:
    """Refuse an observation, or observation space, that this policy was not trained on."""
    check_single(policy)
    found = leaves_by_path(obs, lambda node: isinstance(node, Space))
    expected = spaces_by_path(policy.observation_space)
    unread = trained_spaces(policy).keys() - expected.keys()
    found = {path: leaf for path, leaf in found.items() if path not in unread}
    mismatch = shape_mismatch(found, expected)
    if any(map(is_mask, expected)) and not any(map(is_mask, found)):
        raise InputError(
            f"The observation does not suit the policy: {MASK!r} is missing. Give a dict with "
            f"{', '.join(expected)}, even if the env gives its mask in info or by a method."
        )
    if mismatch:
        raise InputError(
            f"The observation does not suit the policy: {mismatch}. A policy takes one "
            "observation of the env it was trained on; use jax.vmap for a batch."
        )


def for_env(policy: Policy, env: AbstractEnv) -> Policy:
    """The policy, told what its spaces leave out of how this env observes and acts."""
    if isinstance(env, AbstractHostedEnv):
        return with_layout(policy, env._action_layout, hosted=True)
    layout = env._action_layout
    is_plain = layout == ActionLayout.like(policy.action_space)
    return with_layout(policy, None if is_plain else layout)


def with_layout(policy: Policy, layout: ActionLayout | None, *, hosted: bool = False) -> Policy:
    policy = copy.copy(policy)
    object.__setattr__(policy, "_action_layout", layout)
    object.__setattr__(policy, "_hosted", hosted)
    return policy


def trained_spaces(policy: Policy) -> dict[str, Space]:
    """The space of every leaf in training, whether or not the actor reads it."""
    return OrderedDict(zip(policy._observation_paths, policy._observation_spaces, strict=True))


def network_spaces(policy: Policy) -> dict[str, Space]:
    """The space of every leaf that the network takes."""
    return stacked_space(trained_spaces(policy), policy.frame_stack)


def nest(keys: Sequence[Keys], leaves: Iterable[Any]) -> PyTree:
    """Leaves as an observation of dicts, which keep them in order."""
    tree: dict[str, Any] = OrderedDict()
    for path, leaf in zip(keys, leaves, strict=True):
        if not path:
            return leaf
        node = tree
        for outer in path[:-1]:
            node = node.setdefault(outer, OrderedDict())
        node[path[-1]] = leaf
    return tree


def _keys_of(observation_space: PyTree[Space]) -> tuple[Keys, ...]:
    def name(key: Any) -> str:
        return jax.tree_util.keystr((key,), simple=True)

    leaves = jax.tree.leaves_with_path(observation_space, lambda node: isinstance(node, Space))
    return tuple(tuple(map(name, path)) for path, _ in leaves)


def _holds_jax_arrays(obs: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(obs))
