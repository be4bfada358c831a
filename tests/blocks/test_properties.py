"""Returns and replay against plain NumPy, and settings through a file, on drawn inputs."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import eqxrl
from eqxrl import blocks
from eqxrl.agent import describe_agent
from eqxrl.cli.main import AGENTS
from eqxrl.settings import defaults_of, idle_settings, settings_of
from eqxrl.storage.locks import write_config
from tests.helpers import request

STEPS, ENVS = 11, 2
GOES_ON, TERMINATED, TRUNCATED, INVALID = range(4)

numbers = arrays(np.float32, (STEPS, ENVS), elements=st.integers(-8, 8), fill=st.nothing())
endings = arrays(
    int, (STEPS, ENVS), elements=st.sampled_from([*[GOES_ON] * 4, 1, 2, 3]), fill=st.nothing()
)
shares = st.sampled_from([0.0, 0.5, 0.9, 1.0])


@jax.jit
def traces(reward, value, next_value, ending, gamma, decay):
    options = {"terminal": ending == TERMINATED, "ended": ending != GOES_ON}
    options |= {"invalid": ending == INVALID, "gamma": gamma, "trace_lambda": decay}
    return (
        blocks.gae(reward, value, next_value, **options),
        blocks.lambda_returns(reward, next_value, **options),
    )


@given(numbers, numbers, numbers, endings, shares, shares)
def test_returns_under_any_ends(reward, value, next_value, ending, gamma, decay):
    advantage, target = np.zeros((2, STEPS + 1, ENVS))
    for step, env in reversed(list(np.ndindex(STEPS, ENVS))):
        at, after = (step, env), (step + 1, env)
        if ending[at] == INVALID:
            continue
        target[at] = reward[at] + gamma * next_value[at] * (ending[at] != TERMINATED)
        advantage[at] = target[at] - value[at]
        if ending[at] == GOES_ON and step + 1 < STEPS and ending[after] != INVALID:
            advantage[at] += gamma * decay * advantage[after]
            target[at] += gamma * decay * (target[after] - next_value[at])
    found = traces(reward, value, next_value, ending, gamma, decay)
    valid = ending != INVALID
    np.testing.assert_allclose(found[0], advantage[:-1], atol=1e-4)
    np.testing.assert_allclose(found[1][valid], target[:-1][valid], atol=1e-4)


@functools.partial(jax.jit, static_argnames=("rows", "n"))
def replayed(reward, ending, last, gamma, rows, n):
    """Fill a ring up to step `last`, and sample from it. Observations name steps."""
    name = jnp.arange(STEPS * ENVS).reshape(STEPS, ENVS)
    flags = (ending == TERMINATED, ending >= TRUNCATED)
    steps = blocks.Transition(name, name % 3, reward, name, *flags, invalid=ending == INVALID)
    first = jax.tree.map(lambda leaf: leaf[0], steps)
    replay = blocks.Replay.init(first, rows * ENVS + 1, action_space=eqxrl.Discrete(3))

    def add(step, replay):
        return replay.add(jax.tree.map(lambda leaf: leaf[step], steps))

    replay = jax.lax.fori_loop(0, last + 1, add, replay)
    return replay.sample(jax.random.key(last), 200, n_step=n, gamma=gamma)


@pytest.mark.parametrize(("rows", "n"), [(4, 1), (5, 3), (2, 4)])
@given(numbers, endings, st.integers(0, STEPS - 1), shares)
def test_replay_under_any_ends(rows, n, reward, ending, last, gamma):
    ending[last, 0] %= INVALID  # so that there is something to take
    batch = jax.device_get(replayed(reward, ending, last, gamma, rows, n))
    kept = [
        step * ENVS + env
        for step, env in np.ndindex(last + 1, ENVS)
        if step > last - rows and ending[step, env] != INVALID
    ]
    assert set(batch.obs) == set(kept)
    assert batch.action.dtype == np.int32
    for row, name in enumerate(batch.obs):
        step, env = divmod(name, ENVS)
        end = step
        while end < min(step + n - 1, last) and not ending[end, env] and ending[end + 1, env] < 3:
            end += 1
        rewards = reward[step : end + 1, env]
        total = rewards @ gamma ** np.arange(len(rewards))
        found = (batch.reward[row], np.broadcast_to(batch.discount, 200)[row])
        assert found == pytest.approx((total, gamma ** len(rewards)), abs=1e-4)
        assert (batch.action[row], batch.next_obs[row]) == (name % 3, end * ENVS + env)
        assert batch.terminated[row] == (ending[end, env] == TERMINATED)


def values_for(setting):
    """Any value within a setting's own limits, or `None` for one whose kind is not drawn."""
    above, at_least, at_most = setting.description.limits
    if setting.allowed == "true or false":
        return st.booleans()
    if setting.traced:
        low = 2**-100 if above == 0 else -(2**100) if at_least is None else at_least
        return st.floats(low, 2**100 if at_most is None else float(np.float32(at_most)), width=32)
    if setting.name == "hidden_sizes":
        return st.lists(st.integers(1, 999), max_size=3)
    if setting.kinds[0].is_choice:
        return st.sampled_from(setting.kinds[0].allowed.split(", "))
    if setting.name in ("batch_size", "update_epochs", "n_step", "training_interval"):
        return st.integers(1, 999)
    return None


@pytest.mark.parametrize("agent_class", AGENTS)
@given(st.data())
def test_settings_come_back_from_a_file(agent_class, tmp_path_factory, data):
    drawn = {name: values_for(each) for name, each in settings_of(agent_class).items()}
    settings = data.draw(
        st.fixed_dictionaries({}, optional={x: drawn[x] for x in drawn if drawn[x] is not None})
    )
    name, param = ("Pendulum-v1", "g")
    if eqxrl.Box not in agent_class.acts_in:
        name, param = ("CartPole-v1", "gravity")
    value = data.draw(st.floats(-(2**20), 2**20, width=32))
    idle = idle_settings(agent_class, defaults_of(agent_class) | settings)
    settings = {name: each for name, each in settings.items() if name not in idle}
    try:
        agent = agent_class(eqxrl.make_env(name, **{param: value}), **settings)
    except eqxrl.InputError:  # values that do not go together, as v_min above v_max
        reject()

    folder, described = tmp_path_factory.mktemp("settings"), describe_agent(agent, implied=False)
    write_config(folder, described)
    (folder / "config.json").write_text(json.dumps(described))
    for path in folder.iterdir():
        [variant] = request(agent_class, f"config={path}").variants
        read = variant.agent
        assert not variant.config
        assert describe_agent(read) == describe_agent(agent)
        for field in dataclasses.fields(agent)[1:]:
            assert getattr(read, field.name) == getattr(agent, field.name)
