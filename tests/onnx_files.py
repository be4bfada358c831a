"""Spaces and networks to export, and a deployer who plays the file."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import onnx
import onnxruntime

import eqxrl
from eqxrl import AbstractEnv, Box, Discrete, EnvStep, MultiDiscrete
from eqxrl.envs.spaces import zeros_of
from eqxrl.trees import leaves_by_path

VECTOR, PAIR = Box(-np.inf, np.inf, (5,)), Box(-np.inf, np.inf, (2,))
CHOICE, TORQUES = Discrete(3), Box([1, -2], [9, 2])
ENTRIES = {
    "action_mask": Box(0, 1, (3,), bool),
    "board": {"time": Discrete(4, start=1), "view": VECTOR},
    "privileged_state": VECTOR,
}
DIALS = {"action_mask": Box(0, 1, (2, 4), bool), "set": MultiDiscrete([2, 3])}


class Still(AbstractEnv):
    """Only its spaces matter."""

    spaces: Any

    @property
    def observation_space(self):
        return self.spaces[0]

    @property
    def action_space(self):
        return self.spaces[1]

    def reset(self, key):
        return zeros_of(self.observation_space), ()

    def step(self, state, action, key):
        return EnvStep(self.reset(key)[0], state, 0.0, True, False)


class Function(eqx.Module):
    function: Any

    def __call__(self, *inputs):
        return self.function(*inputs)


class Remembering(Function):
    first: Any

    def initial_memory(self):
        return self.first


def observations(space, rows, random):
    def draw(leaf):
        shape = (rows, *leaf.shape)
        if isinstance(leaf, Box):
            values = random.normal(size=shape).astype(np.float32)
            is_whole = leaf.dtype.kind != "f"
            return (
                random.integers(leaf.high + 1, size=shape, dtype=leaf.dtype) if is_whole else values
            )
        sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
        return (random.integers(sizes, size=shape) + leaf.start).astype(np.int32)

    return jax.tree.map(draw, space, is_leaf=lambda node: isinstance(node, eqxrl.Space))


def exported(tmp_path, policy, **options):
    eqxrl.export_policy(tmp_path / "policy.onnx", policy, **options)
    onnx.checker.check_model(tmp_path / "policy.onnx", full_check=True)
    return onnxruntime.InferenceSession(tmp_path / "policy.onnx")


def names(ports):
    return [port.name for port in ports]


def assert_plays_alike(session, policy, space, rows=50, steps=3):
    """As a deployer would: from a memory of zeros, and then on the file's own."""
    inputs, random = session.get_inputs(), np.random.default_rng(1)
    assert {port.shape[0] for port in inputs + session.get_outputs()} == {"batch"}
    dtypes = {"tensor(float)": np.float32}
    fed = {
        x.name: np.zeros((rows, *x.shape[1:]), dtypes.get(x.type, x.type[len("tensor(") : -1]))
        for x in inputs
        if x.name.startswith("memory")
    }
    memory, actions = jax.tree.map(lambda x: np.stack([x] * rows), policy.initial_memory()), []
    for _ in range(steps):
        obs = observations(space, rows, random)
        seen = {path or "obs": leaf for path, leaf in leaves_by_path(obs).items()}
        given = {name: (seen | fed)[name] for name in names(inputs)}
        action, *later = session.run(["action", *(f"next_{name}" for name in fed)], given)
        fed = dict(zip(fed, later, strict=True))
        expected, memory = jax.vmap(policy)(obs, memory)
        np.testing.assert_allclose(action, expected, rtol=1e-4, atol=1e-4, strict=True)
        actions.append(action)
    assert len(np.unique(actions)) > 1
