"""What export refuses, its command, and what it leaves behind."""

import copy
import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import eqxrl
from eqxrl import Box, Discrete, InputError, Policy
from eqxrl.exporting import export
from eqxrl.exporting.convert import convert
from tests.helpers import KEY, ROOT, python
from tests.onnx_files import (
    CHOICE,
    PAIR,
    VECTOR,
    Function,
    Remembering,
    assert_plays_alike,
    exported,
    observations,
)


def test_actions_that_tie_within_rounding_are_no_cause_to_refuse(tmp_path):
    """Eight sums that are equal but for rounding, in which JAX and ONNX Runtime differ."""
    random = np.random.default_rng(0)
    weights = random.uniform(size=100).astype(np.float32)
    linear = eqx.nn.Linear(100, 8, use_bias=False, key=KEY)
    shuffled = jnp.stack([random.permutation(weights) for _ in range(8)])
    layers = [
        eqx.nn.Lambda(lambda x: jnp.tile(x, 100)),
        eqx.tree_at(lambda x: x.weight, linear, shuffled),
    ]
    policy = Policy(eqx.nn.Sequential(layers), Box(-1, 1, (1,)), Discrete(8))
    obs = np.linspace(-1, 1, 200, dtype=np.float32)[:, None]
    [action] = exported(tmp_path, policy).run(None, {"obs": obs})
    assert (action != jax.vmap(policy)(obs)[0]).any()


def assert_refused(tmp_path, policy, cause):
    (earlier := tmp_path / "earlier.onnx").write_bytes(b"precious")
    for path in (earlier, tmp_path / "new" / "policy.onnx"):
        with pytest.raises(InputError, match=cause):
            eqxrl.export_policy(path, policy)
    assert (list(tmp_path.iterdir()), earlier.read_bytes()) == ([earlier], b"precious")


REFUSED = {
    "`pure_callback`": lambda: Function(
        lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")
    ),
    "`scatter`.*apply": lambda: Remembering(lambda x, i: (x.at[i].apply(jnp.tanh), i + 1), 0),
    "`exp`.*complex": lambda: Function(lambda x: jnp.exp(jax.lax.complex(x, x)).real),
    "ONNX Runtime cannot run it": lambda: Function(
        lambda x: x.astype(jnp.bfloat16) @ np.eye(2, dtype=jnp.bfloat16)
    ),
    "memory holds complex64": lambda: Remembering(lambda x, m: (x, m), np.zeros(2, np.complex64)),
    "diverged": lambda: Remembering(lambda x, m: (x, m), np.float32([np.nan])),
    "no finite action": lambda: Function(lambda x: jnp.log(-1 - x**2)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause_and_harms_no_file(cause, tmp_path):
    assert_refused(tmp_path, Policy(REFUSED[cause](), PAIR, PAIR), cause)


@pytest.mark.parametrize(
    ("actions", "fault", "cause"),
    [
        (PAIR, lambda x, m: (1.01 * x + m, x), "in `action`"),
        (Discrete(2), lambda x, m: (x + m + np.float32([0, 0.3]), x), "in `action`"),
        (PAIR, lambda x, m: (x + m, x + 0.01), "in `next_memory`"),
        (PAIR, lambda x, m: (x, x), "in `action`"),  # right at the first step
        (Discrete(2), lambda x, m: (2 * (x + m), x), "in `network_output`"),
    ],
)
def test_a_wrong_conversion_is_caught(actions, fault, cause, tmp_path, monkeypatch):
    def policy_of(function):
        return Policy(Remembering(function, jnp.zeros(2)), PAIR, actions)

    def convert_wrongly(interface):
        interface = copy.copy(interface)
        interface.policy = policy_of(fault)
        return convert(interface)

    monkeypatch.setattr(export, "convert", convert_wrongly)
    assert_refused(tmp_path, policy_of(lambda x, m: (x + m, x)), f"ONNX Runtime gives .* {cause}")


def test_a_conversion_that_goes_wrong_late_in_an_episode_is_caught(tmp_path, monkeypatch):
    def policy_of(last):
        return Policy(Remembering(lambda x, i: (x * (i < last), i + 1), 0), PAIR, PAIR)

    wrong = convert(export.Interface(policy_of(200), PAIR))
    monkeypatch.setattr(export, "convert", lambda _: wrong)
    assert_refused(tmp_path, policy_of(1000), "ONNX Runtime gives .* in `action`")


def test_a_conversion_for_one_batch_size_is_caught(tmp_path, monkeypatch):
    policy = Policy(Function(jnp.tanh), PAIR, PAIR)
    model = onnx.load_from_string(convert(export.Interface(policy, PAIR)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    monkeypatch.setattr(export, "convert", lambda _: model.SerializeToString())
    assert_refused(tmp_path, policy, "ONNX Runtime cannot run it")


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    policy, path = Policy(Function(jnp.tanh), PAIR, PAIR), tmp_path / "policy.onnx"
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), policy)
    for arguments, cause in [
        ((policy, path), "must be an eqxrl.Policy"),
        ((path, batch), "a batch of policies"),
        ((tmp_path / "policy.safetensors", policy), "must end in .onnx"),
    ]:
        with pytest.raises(InputError, match=cause):
            eqxrl.export_policy(*arguments)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(InputError, match=r'pip install "\.\[export\]"'):
        eqxrl.export_policy(path, policy)
    assert not list(tmp_path.iterdir())


def test_the_command_s_file_runs_without_jax(command, tmp_path):
    policy = Policy(eqxrl.nn.QNetwork(VECTOR, CHOICE, key=KEY, hidden_sizes=[9]), VECTOR, CHOICE)
    eqxrl.save_policy(tmp_path / "q.safetensors", policy)
    assert command(f"export {tmp_path}/q.safetensors") == (0, f"Saved in {tmp_path}/q.onnx\n", "")
    np.save(tmp_path / "obs.npy", obs := observations(VECTOR, 1000, np.random.default_rng(0)))
    script = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("q.onnx")
print(session.run(["action"], {"obs": numpy.load("obs.npy")})[0].tolist())
assert not {"jax", "jaxlib", "eqxrl"} & set(sys.modules)
"""
    actions = json.loads(python("-c", script, cwd=tmp_path).stdout)
    assert actions == jax.vmap(policy)(obs)[0].tolist()
    assert set(actions) == {0, 1, 2}
    for words, cause in [("env_params.g=1", "holds no env"), ("snapshot=best", "a run folder")]:
        status, _, error = command(f"export {tmp_path}/q.safetensors {words}")
        assert (status, cause in error) == (2, True)


@pytest.mark.slow
def test_the_page_s_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (ROOT / "docs/export.md").read_text(encoding="utf-8").splitlines()
    training, exporting = (x.removeprefix("eqxrl ") for x in lines if x.startswith("eqxrl "))
    small = "total_timesteps=512 num_envs=4 num_steps=16 num_minibatches=2 seeds=2 snapshots=2"
    assert command(training.replace("total_timesteps=1e5", small))[0] == 0
    runs = eqxrl.load_runs("runs/pendulum")
    best = max(runs, key=lambda run: run.eval_return)
    step = min(best.snapshots)
    for words, path, policy in [
        (exporting, "policy.onnx", best.policy),
        (
            f"export runs/pendulum snapshot={step}",
            "runs/pendulum/policy.onnx",
            best.snapshots[step],
        ),
    ]:
        assert f"seed {best.seed}" in command(words)[1]
        assert_plays_alike(onnxruntime.InferenceSession(path), policy, policy.observation_space)


@pytest.mark.slow
def test_an_own_agent_s_script_exports_its_network(command, tmp_path):
    class Own(eqxrl.DQN):
        def policy(self, state):
            network = Function(super().policy(state).network)
            return Policy(network, self.env.observation_space, self.env.action_space)

    small = "recipe=none total_timesteps=500 buffer_size=500 hidden_sizes=[] eval_episodes=0"
    status, _, error = command(f"env=CartPole-v1 {small} out={tmp_path}", Own)
    assert status == 0, error
    status, _, error = command(f"export {tmp_path}")
    assert (status, "your own network" in error) == (2, True)
    assert command(f"export {tmp_path}", Own)[0] == 0
    policy = eqxrl.load_runs(tmp_path, like=Own("CartPole-v1", hidden_sizes=()))[0, 0].policy
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_plays_alike(session, policy, policy.observation_space)


@pytest.mark.slow
def test_the_converter_leaves_the_process_as_it_was(tmp_path):
    script = """
import logging, os, sys, warnings
import equinox as eqx, jax, numpy as np, eqxrl
space = eqxrl.Box(-1, 1, (2,))
policy = eqxrl.Policy(eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), space, space)
assert not {"jax2onnx", "onnx", "onnxruntime"} & set(sys.modules)
owners = [jax, jax.numpy, jax.numpy.linalg, jax.nn, jax.lax, jax.random, jax.image, eqx, eqx.nn]
owners += [each for each in vars(eqx.nn).values() if isinstance(each, type)]
before = [(owner, name, x) for owner in owners for name, x in vars(owner).items()]
settings = dict(jax.config.values), dict(os.environ)
eqxrl.export_policy("policy.onnx", policy)
assert not (changed := [x[:2] for x in before if vars(x[0])[x[1]] is not x[2]]), changed
assert settings[0].items() <= jax.config.values.items() and settings[1] == dict(os.environ)
assert not logging.root.handlers
jax.jit(jax.vmap(jax.grad(lambda obs: policy(obs)[0].sum())))(np.ones((3, 2), np.float32))
"""
    done = python("-c", script, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("", "")
