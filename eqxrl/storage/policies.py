"""Policy files. The format is described in docs/formats.md.

A file holds no code, and a class may be renamed, or changed under its name. So a user's own network
is known by its output fingerprint: its outputs for a few fixed observations. A network that cannot
read an observation of dicts has no fingerprint, and loads with a warning.

In the manifest, a discrete space has its `start`, and a dict of `parts` has its `keys`. An
`action_layout` has each part's `shape`, and a Python env's `dtype` and float64 `bounds`. If it has
`choices`, the action is an index into their combinations.
"""

import functools
import logging
import math
import os
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.actions import parts_of
from eqxrl.blocks.apply import Network, forward, in_inference, initial_memory, self_contained
from eqxrl.blocks.frames import stacked_space
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.envs.spaces import (
    ActionLayout,
    Box,
    Discrete,
    MultiDiscrete,
    Part,
    Space,
    spaces_by_path,
    start_of,
)
from eqxrl.errors import InputError
from eqxrl.nn.actor_critic import ActorCritic, RecurrentActorCritic, SharedActorCritic
from eqxrl.nn.continuous import Actor
from eqxrl.nn.q_networks import (
    ImplicitQuantileNetwork,
    LayerNormQNetwork,
    QNetwork,
    RecurrentQNetwork,
)
from eqxrl.policy import Policy, check_single, nest, network_spaces, trained_spaces, with_layout
from eqxrl.settings import plain, show
from eqxrl.storage import migrations
from eqxrl.storage.files import FORMAT, damaged, read_arrays, write_arrays
from eqxrl.trees import Packed, leaves_by_path, shape_mismatch

# The only classes that a file can name.
_DEFAULT_NETWORKS: dict[str, Any] = {
    "actor_critic": ActorCritic,
    "shared_actor_critic": SharedActorCritic,
    "recurrent_actor_critic": RecurrentActorCritic,
    "q_network": QNetwork,
    "implicit_quantile_network": ImplicitQuantileNetwork,
    "layer_norm_q_network": LayerNormQNetwork,
    "recurrent_q_network": RecurrentQNetwork,
    "actor": Actor,
}
_FINGERPRINT = "probe"  # its name in a file
_FINGERPRINT_STEPS, _MOST_OUTPUTS = 4, 64


def save_policy(path: str | os.PathLike[str], policy: Policy) -> None:
    """Save one policy, with its observation statistics and action bounds, as a safetensors file.

    ```python
    result = eqxrl.train(eqxrl.PPO("CartPole-v1"), jax.random.key(0))
    eqxrl.save_policy("policy.safetensors", result.policy)
    ```
    """
    if not isinstance(policy, Policy):
        raise InputError(f"policy={show(policy)}: must be an eqxrl.Policy, such as result.policy.")
    check_single(policy)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    manifest = _manifest(policy)
    write_arrays(path, _stored_arrays(policy, manifest), manifest)


def save_policies(paths: Iterable[Path], batch: Policy) -> None:
    """Write the first policies of a batch, a file each."""
    arrays, manifest = stored_batch(batch)
    for index, path in enumerate(paths):
        write_arrays(path, {name: array[index] for name, array in arrays.items()}, manifest)


def stored_batch(batch: Policy) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays of their files, stacked, and the manifest that they share."""
    batch = jax.device_get(batch)
    manifest = _manifest(jax.tree.map(lambda leaf: leaf[0], batch))
    return _stored_arrays(batch, manifest), manifest


def load_policy(
    path: str | os.PathLike[str], *, like: AbstractAgent | Policy | Network | None = None
) -> Policy:
    """Load a policy from a file.

    ```python
    policy = eqxrl.load_policy("policy.safetensors")
    action, _ = policy(obs)
    policy = eqxrl.load_policy("own.safetensors", like=agent)  # with your own network
    ```

    Args:
        path: A file from `save_policy`, or from a run folder.
        like: Needed only for your own network, since a file holds weights and no code. Pass the
            agent that trained the policy, or any policy or network with the same code.
    """
    path = Path(path)
    return build_policy(path, *read_arrays(path, "policy", FORMAT), like)


def build_policy(path: Path, arrays: dict[str, Any], manifest: dict[str, Any], like: Any) -> Policy:
    """From what was read at `path`."""
    try:
        manifest = migrations.upgrade_policy(manifest)
        observations = OrderedDict(
            (entry["path"], _read_space(entry, arrays, f"observations/{index}"))
            for index, entry in enumerate(manifest["observations"])
        )
        keys = [tuple(entry["keys"]) for entry in manifest["observations"]]
        observation_space = nest(keys, observations.values())
        actions = _read_space(manifest["actions"], arrays, "actions")
        described = manifest["network"]
        layout = manifest["action_layout"] and _read_layout(manifest["action_layout"], actions)
        squashed, depth = manifest["squashed"], manifest["frame_stack"]
        categorical, actor_obs, hosted = (
            manifest[x] for x in ("categorical", "actor_obs", "python_env")
        )
        seen = stacked_space(observations, depth)
        custom = described["type"] == "custom"
        network = None if custom else _blank_network(described, seen, actions)
        normalizer = jax.eval_shape(
            lambda: ObservationNormalizer(observations, enabled=manifest["normalized"])
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    if custom and like is None:
        raise InputError(
            f"{path} holds the weights of your own network, {described['name']}. Open it in "
            "Python, with like=agent to supply the code."
        )

    policy = Policy(
        network or _network_of(like),
        observation_space,
        actions,
        normalizer=normalizer,
        squashed=squashed,
        frame_stack=depth,
        categorical=categorical,
        actor_obs=actor_obs or tuple(observations),
    )
    policy = with_layout(policy, layout or None, hosted=bool(hosted))
    fingerprint = arrays.pop(_FINGERPRINT, None)
    parts = _stored_parts(policy)
    expected = leaves_by_path(parts)
    if mismatch := shape_mismatch(arrays, expected):
        raise InputError(f"{path} does not fit the network: {mismatch}.")
    leaves = jax.device_put([arrays[name] for name in expected])
    loaded = jax.tree.unflatten(jax.tree.structure(parts), leaves)
    policy = eqx.tree_at(
        lambda policy: (policy._network.arrays, policy.normalizer.moments, policy.exploration),
        policy,
        (loaded["network"], loaded["moments"], loaded["exploration"]),
    )
    if custom:
        _check_code(path, policy, described["name"], fingerprint)
    return policy


def _stored_arrays(policy: Policy, manifest: dict[str, Any]) -> dict[str, Any]:
    outputs = _output_fingerprint(policy) if manifest["network"]["type"] == "custom" else None
    return leaves_by_path(_stored_parts(policy) | {_FINGERPRINT: jax.device_get(outputs)})


def _manifest(policy: Policy) -> dict[str, Any]:
    return {
        "kind": "policy",
        "format": FORMAT,
        "network": _describe_network(policy),
        "observations": [
            {"path": "/".join(keys), "keys": keys, **_describe_space(space)}
            for keys, space in zip(
                policy._observation_keys, policy._observation_spaces, strict=True
            )
        ],
        "actor_obs": policy._actor_obs,
        "normalized": any(policy.normalizer.moments),
        "actions": _describe_space(policy.action_space),
        "action_layout": policy._action_layout and _describe_layout(policy._action_layout),
        "python_env": policy._hosted,
        "squashed": policy.squashed,
        "frame_stack": policy.frame_stack,
        "categorical": policy.categorical,
    }


def _check_code(path: Path, policy: Policy, saved_name: str, fingerprint: Any) -> None:
    name = type(policy.network).__name__
    if fingerprint is not None and not _matches(policy, fingerprint):
        raise InputError(
            f"{path} does not fit the network: with its weights, the {name} of like= gives other "
            f"outputs than the {saved_name} that was saved. Pass the code that trained it."
        )
    if fingerprint is None:
        logging.getLogger("eqxrl").warning(
            f"{path} was saved from a {saved_name}, and like= gives a {name}. The file cannot tell "
            "whether their code is the same."
        )


def _stored_parts(policy: Policy) -> dict[str, Any]:
    """A policy's arrays under the names that the format fixes."""
    return {
        "network": policy._network.arrays,
        "observations": tuple(trained_spaces(policy).values()),
        "moments": policy.normalizer.moments,
        "actions": policy.action_space,
        "exploration": policy.exploration,
    }


def _describe_space(space: PyTree[Space]) -> dict[str, Any]:
    if isinstance(space, tuple):
        return {"type": "tuple", "parts": list(map(_describe_space, space))}
    if isinstance(space, dict):
        keys = sorted(space)
        return {
            "type": "dict",
            "keys": plain(keys),
            "parts": [_describe_space(space[x]) for x in keys],
        }
    if isinstance(space, Discrete):
        return {"type": "discrete", "n": space.n, "start": space.start}
    if isinstance(space, MultiDiscrete):
        return {"type": "multi_discrete", "nvec": space.nvec, "start": space.start}
    return {"type": "box", "shape": space.shape, "dtype": space.dtype.name}


def _read_space(described: dict[str, Any], arrays: dict[str, Any], prefix: str) -> PyTree[Space]:
    if described["type"] in ("tuple", "dict"):
        keys = _read_keys(described) or range(len(described["parts"]))
        pairs = zip(keys, described["parts"], strict=True)
        parts = {key: _read_space(part, arrays, f"{prefix}/{key}") for key, part in pairs}
        return parts if described["type"] == "dict" else tuple(parts.values())
    if described["type"] == "discrete":
        return Discrete(described["n"], described["start"])
    if described["type"] == "multi_discrete":
        return MultiDiscrete(described["nvec"], described["start"])
    low, high = arrays[f"{prefix}/low"], arrays[f"{prefix}/high"]
    return Box(low, high, described["shape"], described["dtype"])


def _read_keys(described: dict[str, Any]) -> list[Any]:
    return [tuple(key) if isinstance(key, list) else key for key in described.get("keys", ())]


def _describe_layout(layout: ActionLayout) -> dict[str, Any]:
    def describe(node: Any) -> dict[str, Any]:
        if isinstance(node, Part):  # JSON has no infinity, so bounds are text
            bounds = node.bounds and [list(map(str, bound)) for bound in node.bounds]
            return {"shape": node.shape, "dtype": node.dtype, "bounds": bounds}
        keys = {"keys": plain(list(node))} if isinstance(node, dict) else {}
        return keys | {"parts": list(map(describe, node.values() if keys else node))}

    choices = {"choices": _describe_space(layout.choices)} if layout.choices else {}
    return describe(layout.structure.unflatten(layout.parts)) | choices


def _read_layout(described: dict[str, Any], actions: PyTree[Space]) -> ActionLayout:
    def read(node: dict[str, Any]) -> Any:
        if "parts" in node:
            parts = tuple(map(read, node["parts"]))
            return dict(zip(_read_keys(node), parts, strict=True)) if "keys" in node else parts
        bounds: Any = node["bounds"] and tuple(tuple(map(float, x)) for x in node["bounds"])
        return Part(tuple(node["shape"]), node["dtype"] and np.dtype(node["dtype"]).name, bounds)

    choices: Any = _read_space(described["choices"], {}, "") if "choices" in described else None
    layout = ActionLayout.of(read(described), choices)
    size = sum(math.prod(part.shape) for part in spaces_by_path(actions).values())
    if not choices and sum(math.prod(part.shape) for part in layout.parts) != size:
        raise ValueError("its action_layout does not fit its actions")
    return layout


def _describe_network(policy: Policy) -> dict[str, Any]:
    leaves, structure = jax.tree.flatten(policy)
    return _describe_shapes(structure, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=32)  # it traces, and a sweep saves thousands of like blocks
def _describe_shapes(structure: Any, *shapes: jax.ShapeDtypeStruct) -> dict[str, Any]:
    policy: Policy = jax.tree.unflatten(structure, shapes)
    network = policy.network
    for name, default in _DEFAULT_NETWORKS.items():
        if type(network) is default:
            described = {"type": name, **dict(network.architecture)}
            # One that was built for other spaces, or operated on since, cannot be rebuilt.
            blank = _blank_network(described, network_spaces(policy), policy.action_space)
            if eqx.tree_equal(blank, policy._network):
                return described
    return {"type": "custom", "name": type(network).__name__}


def _blank_network(described: dict[str, Any], observations: Any, actions: PyTree[Space]) -> Packed:
    """The shapes of a default network."""
    build = _DEFAULT_NETWORKS[described["type"]]
    arguments = {name: value for name, value in described.items() if name != "type"}

    def blank() -> Packed:
        network = build(observations, actions, key=jax.random.key(0), **arguments)
        return Packed(in_inference(self_contained(network)))

    return jax.eval_shape(blank)


def _network_of(like: Any) -> Packed:
    if isinstance(like, AbstractAgent):
        like = jax.eval_shape(lambda agent=like: agent.policy(agent.init(jax.random.key(0))))
    if isinstance(like, Policy):
        return like._network
    like = self_contained(like)  # it may be the pair from `eqx.nn.make_with_state`
    if not isinstance(like, eqx.Module) or not callable(like):
        raise InputError(f"like={show(like)}: must be an agent, a policy or a network.")
    return like if isinstance(like, Packed) else Packed(like)


def _output_fingerprint(policy: Policy) -> Float[Array, " output"] | None:
    """`None` for a network that needs its env's own class of observation, which a file lacks."""
    try:
        return _outputs(policy) if policy.exploration.ndim == 0 else _batch_outputs(policy)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _matches(policy: Policy, stored: Float[np.ndarray, " output"]) -> bool:
    """Whether this policy gives the stored outputs, but for another device's rounding."""
    found = _output_fingerprint(policy)
    if found is None or found.shape != stored.shape:
        return False
    tolerance = 0.05 if "f16[" in str(_outputs.trace(policy).jaxpr) else 1e-3
    scale = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return np.allclose(found, stored, tolerance, 0.01 * tolerance * (scale + 1), equal_nan=True)


@jax.jit
def _outputs(policy: Policy) -> Float[Array, " output"]:
    def step(memory: PyTree[Array], obs: PyTree[Array]) -> Any:
        output, memory = forward(policy._network, obs, memory)
        parts = output if isinstance(output, tuple) else (output,)
        numbers = [jnp.ravel(x) for part in parts for x in _numbers(part)]
        return memory, jnp.concatenate(numbers, dtype=jnp.float32)[:_MOST_OUTPUTS]

    observations = nest(policy._observation_keys, map(_samples, network_spaces(policy).values()))
    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, initial_memory(policy.network), observations)[1].ravel()


_batch_outputs = jax.jit(jax.vmap(_outputs))


def _samples(space: Space) -> Array:
    """These values are part of the policy file format."""
    counts = np.arange(_FINGERPRINT_STEPS * math.prod(space.shape)).reshape(
        _FINGERPRINT_STEPS, *space.shape
    )
    if not isinstance(space, Box):
        sizes = np.asarray(space.n if isinstance(space, Discrete) else space.nvec)
        return jnp.asarray(start_of(space) + counts % sizes, space.dtype)
    waves = 2 * np.sin(1 + 2.4 * counts)
    is_float = jnp.issubdtype(space.dtype, jnp.floating)
    return jnp.asarray(waves if is_float else waves > 0).astype(jnp.result_type(space.dtype))


def _numbers(output: Any) -> list[Any]:
    """Of a distribution, only what is continuous in its parameters: rounding may flip a choice."""
    if not isinstance(output, distrax.Distribution):
        return jax.tree.leaves(output)
    if isinstance(output, distrax.Joint):
        return [number for part in parts_of(output) for number in _numbers(part)]
    mode = jnp.asarray(output.mode())
    densities = [output.log_prob(mode), output.log_prob(jnp.zeros_like(mode))]
    return [*densities, mode] if jnp.issubdtype(mode.dtype, jnp.floating) else densities
