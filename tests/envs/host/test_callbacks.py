"""Python envs under JAX's transformations, and the handles that stand for them."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.envs.host import callbacks, server
from eqxrl.envs.host.autoreset import Row, StepBuffers
from eqxrl.envs.host.callbacks import raising_env_errors
from tests.envs.host.helpers import CLOCK, by_env, play, reset, step_once
from tests.helpers import KEY, assert_identical, python
from tests.python_envs import FAULTS, Clock, Counted, Cue, Push


def test_a_key_repeats_and_each_vmapped_run_has_envs_of_its_own():
    actions = np.stack([by_env([0, 0, 0, 0], [0, 1, 0, 0]), by_env([1, 0, 0, 0], [0, 0, 0, 1])])
    keys = jax.random.split(KEY)
    over_actions = jax.vmap(functools.partial(play, CLOCK), (0, None))
    nested = jax.jit(jax.vmap(over_actions, (None, 0)))(actions, keys)
    for seed, row in np.ndindex(2, 2):
        alone = play(CLOCK, actions[row], keys[seed])
        assert_identical(jax.tree.map(lambda x, at=(seed, row): x[at], nested), alone)
    assert len(np.unique(nested[0].obs[:, 0, 0, :, 1])) == 4


def test_a_device_that_shares_no_memory_gets_the_same(monkeypatch):
    actions = np.stack([by_env([0, 0, 0, 0], [0, 1, 0, 2])] * 2)
    expected = play(CLOCK, actions[0])
    monkeypatch.setattr(callbacks, "shares_memory", lambda: False)
    found = jax.jit(jax.vmap(functools.partial(play.__wrapped__, CLOCK)))(actions)
    jax.effects_barrier()
    assert_identical(jax.tree.map(lambda x: x[1], found), expected)


@pytest.mark.slow
def test_a_platform_that_leaves_out_the_cpu_still_calls_out():
    script = """
import jax, jax.extend.backend, jaxlib.xla_client
jax.extend.backend.register_backend_factory("accelerator", jaxlib.xla_client.make_cpu_client)
jax.config.update("jax_platforms", "accelerator")
from eqxrl.envs.host import callbacks
from tests.envs.host.helpers import CLOCK, by_env, play
assert list(jax.extend.backend.backends()) == ["accelerator"]
callbacks.shares_memory = lambda: False
reward = play(CLOCK, by_env([0, 0]))[0].reward
on_accelerator = reward.devices() == set(jax.devices("accelerator")) != set(jax.devices("cpu"))
print(reward.sum(), on_accelerator)
"""
    assert python("-c", script).stdout.split() == ["4.0", "True"]


def test_a_state_is_stepped_once_and_by_its_own_env():
    def step(env, envs):
        return step_once(env, envs, np.int32([0]))[0]

    start = reset(CLOCK, KEY, 1)
    first = step(CLOCK, start)
    jax.block_until_ready(step(CLOCK, first))
    with pytest.raises(eqxrl.InputError, match="stepped only once"), raising_env_errors():
        jax.block_until_ready(step(CLOCK, first))
    with pytest.raises(eqxrl.InputError, match="This state's envs are"), raising_env_errors():
        jax.block_until_ready(step(eqxrl.make_env(Clock), step(CLOCK, start)))


def test_a_gradient_is_refused_and_a_diverged_action_is_kept_from_the_env():
    env = eqxrl.make_env(Push)
    with pytest.raises(eqxrl.InputError, match="gradient cannot pass"):
        jax.grad(lambda actions: play(env, actions)[0].reward.sum())(jnp.zeros((1, 2, 1)))
    steps, _ = play(env, jnp.array([[[0], [jnp.nan]]]))
    np.testing.assert_array_equal(steps.reward, [[0.5, np.nan]])
    assert not steps.invalid.any()


def test_two_threads_that_step_one_start_get_envs_of_their_own():
    host = server.CallbackServer(eqxrl.make_env(Cue), 1, logged=False)
    start, seed = np.zeros(server.HANDLE_SIZE, np.uint32), np.zeros(2, np.uint32)
    obs, table = [np.zeros((1, 1), np.float32)], np.zeros((len(Row), 1), np.float32)
    host.open(start, seed, obs)
    both = start.copy(), start.copy()

    def step(handle):
        host.step(handle, seed, [np.zeros(1, int)], None, StepBuffers(table, obs, obs))

    other = threading.Thread(target=step, args=[both[1]])
    FAULTS[Counted.steps + 1] = lambda: (other.start(), other.join())  # in the midst of a step
    step(both[0])
    ids = {handle[server.Word.ID] for handle in both}
    server.close(ids)
    assert len(ids) == 2
