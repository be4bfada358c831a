"""Loops that a GPU runs without waiting for the host."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.blocks.actions import best
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, slow_except
from tests.toy_envs import ContinuousPlateau, Plateau


@pytest.fixture(params=["cpu", "gpu"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)


def primitives(function, *args):
    def names(jaxpr):
        yield from (equation.primitive.name for equation in jaxpr.eqns)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from names(inner)

    return set(names(jax.make_jaxpr(function)(*args).jaxpr))


def primitives_of_training(agent):
    return primitives(jax.vmap(lambda key: eqxrl.train(agent, key)), jax.random.split(KEY))


@pytest.mark.parametrize("name", slow_except(SMALL_AGENTS, "ppo", "dqn"))
def test_no_agent_has_a_loop_of_traced_length(name):
    make = SMALL_AGENTS[name]

    class Pooled(Plateau if make.func.acts_in[0] is eqxrl.Discrete else ContinuousPlateau):
        costly_reset = True

    has_replay = "training_interval" in make.func.__dataclass_fields__
    several_updates = {"training_interval": 3} if has_replay else {}
    assert "while" not in primitives_of_training(make(Pooled(), **several_updates))


def test_an_env_s_own_solver_may_have_one():
    class Solving(Plateau):
        def step(self, state, action, key):
            state = jax.lax.while_loop(lambda x: x < action, lambda x: x + 1, state)
            return super().step(state, action, key)

    assert "while" in primitives_of_training(SMALL_AGENTS["dqn"](Solving()))


def mixed_step(total, x):
    outputs = {
        "flag": x > 0,
        "count": jnp.int32(2**31 - 1) - (x > 1),
        "byte": x.astype(jnp.uint8)[:1],
        "large": jnp.full((70, 70), total),
        "empty": jnp.zeros((0, 2)),
        "floats": (total, x * total),
        "nothing": None,
    }
    return jnp.sin(total) + x.sum(), outputs


@pytest.mark.parametrize("axes", [0, 1, 2])
@pytest.mark.usefixtures("either_form")
def test_scan_gives_what_jax_s_does(axes):
    inputs = jnp.arange(2**axes * 15.0).reshape(*[2] * axes, 5, 3) % 4

    def run(scan):
        def function(inputs):
            return scan(mixed_step, jnp.float32(1), inputs)

        for _ in range(axes):
            function = jax.vmap(function)
        return jax.jit(function)(inputs)

    ours, theirs = run(blocks.scan), run(jax.lax.scan)
    assert jax.eval_shape(lambda: ours) == jax.eval_shape(lambda: theirs)
    assert_identical(ours, theirs)


@pytest.mark.usefixtures("either_form")
def test_scan_passes_keys_through():
    keys = jax.random.split(KEY, 3)
    assert (blocks.scan(lambda _, key: (None, key), None, keys)[1] == keys).all()


@pytest.mark.usefixtures("either_form")
def test_gradients_pass_through_scan_when_and_repeat():
    def ours(x):
        def step(total, row):
            total = blocks.when(row[0] > 1, jnp.square, total)
            total, _ = blocks.repeat(jnp.int32(2), lambda _, x: (x * row[1], {}), total, at_most=3)
            return mixed_step(total, row)

        return blocks.scan(step, x[0, 0], x)[1]["floats"][1].sum()

    def plain(x):
        def step(total, row):
            return mixed_step(jnp.where(row[0] > 1, total**2, total) * row[1] ** 2, row)

        return jax.lax.scan(step, x[0, 0], x)[1]["floats"][1].sum()

    inputs = jax.random.uniform(KEY, (2, 4, 3), maxval=2)
    found, expected = (jax.jit(jax.vmap(jax.grad(each)))(inputs) for each in (ours, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_when_changes_only_the_seeds_that_need_it_and_runs_only_if_one_does():
    calls = []

    def change(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    apply = jax.jit(jax.vmap(jax.vmap(lambda needed: blocks.when(needed, change, jnp.int32(5)))))
    assert apply(np.zeros((2, 2), bool)).tolist() == [[5, 5], [5, 5]]
    jax.effects_barrier()
    assert not calls
    assert apply(np.array([[0, 0], [0, 1]], bool)).tolist() == [[5, 5], [5, 6]]
    jax.effects_barrier()
    assert calls


@pytest.mark.parametrize(
    ("count", "at_most", "total", "mean"),
    [
        *[(0, at_most, 0, np.nan) for at_most in (1, 4)],
        *[(1, at_most, 1, 10) for at_most in (1, 4)],
        *[(3, at_most, 6, 11) for at_most in (3, 4)],
    ],
)
def test_repeat_runs_so_many_updates_and_averages_what_they_report(count, at_most, total, mean):
    def update(index, state):
        return state + index + 1, {"loss": jnp.where(index == 1, jnp.nan, 10.0 + index)}

    def repeat(count):
        return blocks.repeat(count, update, jnp.int32(0), at_most=at_most)

    state, metrics = jax.jit(repeat)(count)
    np.testing.assert_equal((int(state), float(metrics["loss"])), (total, mean))


@pytest.mark.parametrize("chunks", [1, 4, 100])
def test_a_rollout_postprocessed_in_chunks_is_the_whole_one(chunks):
    env, sizes = eqxrl.make_env("CartPole-v1", max_steps_in_episode=4), []

    def next_obs(batch):
        sizes.append(len(batch.reward))
        return batch.next_obs

    def roll_out(**options):
        collector, actions = blocks.Collector.init(env, KEY, 2), jnp.arange(12).reshape(6, 2) % 2
        return collector.roll_out(env, jnp.sum, lambda *x: x[2], actions, KEY, **options)

    collector, rollout, episodes = jax.jit(roll_out)()
    in_chunks = jax.jit(lambda: roll_out(postprocess=next_obs, chunks=chunks))()
    assert_identical(in_chunks, (collector, rollout.next_obs, episodes))
    assert set(sizes) == {{1: 12, 4: 4, 100: 2}[chunks]}


@pytest.mark.usefixtures("either_form")
def test_scan_promotes_a_python_number_as_jax_s_does():
    _, sums = blocks.scan(lambda total, x: (total + x, total), 0, jnp.array([0.5, 0.25, 0.5]))
    assert sums.tolist() == [0, 0.5, 0.75]


@pytest.mark.parametrize(("backend", "writes_rows"), [("cpu", False), ("gpu", True)])
def test_only_a_gpu_pays_for_its_own_form_of_scan(backend, writes_rows, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    found = primitives(lambda x: blocks.scan(lambda _, row: (None, row), None, x), jnp.ones(3))
    assert (found != {"scan", "jit"}) == writes_rows


def test_scan_refuses_inputs_of_unequal_lengths():
    with pytest.raises(AssertionError, match="prefix"):
        blocks.scan(lambda state, x: (state, x[1]), None, (jnp.arange(4), jnp.arange(2)))


def test_scan_gives_concrete_values_without_jit():
    with jax.disable_jit():
        assert blocks.scan(lambda total, x: (total + float(x), None), 0.0, jnp.ones(2))[0] == 2


def test_the_best_of_a_few_is_their_argmax():
    values = jnp.array([[1, 3, 3], [2, 2, 2], [-np.inf, np.nan, -np.inf], [-np.inf, -5, -4]])
    assert best(values).tolist() == [1, 0, 1, 2]


def test_a_gpu_s_form_of_a_layer_gives_a_cpu_s_gradients(monkeypatch):
    network = eqxrl.nn.MLP([3, 16, 2], "relu", key=KEY)

    def gradients(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        obs = jnp.arange(12.0).reshape(4, 3) / 9
        return jax.jit(jax.grad(lambda network: jnp.square(jax.vmap(network)(obs)).sum()))(network)

    for one, other in zip(*map(jax.tree.leaves, map(gradients, ["cpu", "gpu"])), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
