"""A small rollout is one kernel on a CPU, and no other rollout suffers for it."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.blocks import one_kernel
from tests.helpers import KEY, SMALL_AGENTS
from tests.kernel_cases import OTHER_STEPS, PLAIN_STEPS, arguments, check, rollouts
from tests.toy_envs import Plateau

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's compiler")


def test_every_kind_of_step_gives_what_plain_jax_does_under_the_compiler_s_own_flags():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernel_cases"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XLA_FLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [*PLAIN_STEPS, *OTHER_STEPS]


def test_each_operation_that_counts_as_plain_is_tried_there():
    def names(jaxpr):
        yield from (equation.primitive.name for equation in jaxpr.eqns)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from names(inner)

    ours, _ = rollouts(PLAIN_STEPS["every plain operation"])
    tried = set(names(jax.make_jaxpr(ours)(*arguments()).jaxpr))
    assert tried >= one_kernel._PLAIN


def test_xla_runs_it_as_one_kernel(tmp_path):
    def step(over_envs, xs, row):
        return over_envs(jnp.sin)(xs + row), xs

    def kernels_run(steps):
        roll_out = jax.jit(lambda rows: one_kernel.scan_envs(step, rows[0], rows, 4, None))
        rows = jnp.ones((steps, 4, 500))
        jax.block_until_ready(roll_out(rows))
        with jax.profiler.trace(tmp_path / str(steps), create_perfetto_trace=True):
            jax.block_until_ready(roll_out(rows))
        (path,) = (tmp_path / str(steps)).rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        return sum("hlo_op" in event.get("args", {}) for event in events)

    assert 0 < kernels_run(200) == kernels_run(20) < 20


@pytest.mark.parametrize(
    ("name", "seeds", "in_one"),
    [("layers", (3,), True), ("layers", (2, 2), True), ("layers", (17,), False)]
    + [("layers", (5, 4), False)]
    + [(name, (3,), False) for name in ("a matrix product", "a sort", "a large sum")],
)
def test_seeds_get_what_plain_jax_gives(name, seeds, in_one):
    pair = rollouts((PLAIN_STEPS | OTHER_STEPS)[name])
    for _ in seeds:
        pair = [jax.vmap(each) for each in pair]
    check(*pair, *arguments(*seeds), one_kernel=in_one)


def test_seeds_may_share_a_weight():
    pair = [jax.vmap(each, (None, 0)) for each in rollouts(PLAIN_STEPS["layers"])]
    check(*pair, arguments()[0], arguments(3)[1], one_kernel=True)


@pytest.mark.parametrize("name", ["layers", "a table", "a matrix product", "a sort", "a large sum"])
def test_gradients_are_those_of_plain_jax(name):
    def gradient(roll_out):
        return jax.grad(lambda *given: jax.vmap(roll_out)(*given)[1].sum(), (0, 1))

    pair = map(gradient, rollouts((PLAIN_STEPS | OTHER_STEPS)[name]))
    check(*pair, *arguments(2), one_kernel=False)


def test_what_has_no_tangent_stays_out_of_a_gradient():
    def step(weight, over_envs, state, row):
        return (state[0] * weight, state[1] * row), None

    def loss(weight):
        state = (jnp.ones(4), jnp.ones(4))
        (scaled, zeros), _ = one_kernel.scan_envs(
            lambda *rest: step(weight, *rest), state, jnp.zeros((2, 4)), 4, None
        )
        return (scaled + jnp.sqrt(zeros)).sum()  # whose slope at 0 is infinite

    assert jax.jit(jax.grad(loss))(3.0) == 24


@pytest.mark.parametrize("name", ["ppo", "pqn", "recurrent_ppo"])
def test_an_agent_learns_the_same_with_it(name, monkeypatch):
    agent = SMALL_AGENTS[name](eqxrl.make_env("CartPole-v1"), total_timesteps=512)

    def train():
        jax.clear_caches()
        lowered = jax.jit(lambda key: eqxrl.train(agent, key).metrics).lower(KEY)
        return "xla_cpu_small_call" in lowered.as_text(), lowered.compile()(KEY)

    in_one, found = train()
    monkeypatch.setattr(one_kernel, "_MOST_ENVS", 0)
    still_in_one, expected = train()
    jax.clear_caches()
    assert (in_one, still_in_one) == (True, False)
    for metric in expected:
        np.testing.assert_allclose(found[metric], expected[metric], rtol=1e-3, atol=1e-5)


def test_an_env_with_products_sorts_and_large_sums_trains_under_run():
    class Busy(Plateau):
        def step(self, state, action, key):
            noise = jnp.sort(jax.random.uniform(key, (70, 70)))
            step = super().step(state, action, key)
            return step._replace(reward=step.reward * ((noise @ noise).sum() > 0))

    runs = eqxrl.run(SMALL_AGENTS["ppo"](Busy(), total_timesteps=256), seeds=4, eval_points=1)
    assert [run.eval_return for run in runs] == [2] * 4
