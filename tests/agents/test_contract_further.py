"""What every agent must do, for those of `MORE_AGENTS`. Each compiles one program for all of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.settings import idle_settings, settings_of
from eqxrl.storage.checkpoints import KeptStates
from eqxrl.storage.records import read_summary
from eqxrl.trees import leaves_by_path
from tests.helpers import KEY, MORE_AGENTS, assert_same_runs, differ, exhaustive

pytestmark = pytest.mark.slow

STEPS = 6400
VARIANTS = ("droq", "simba", "prioritized_td3")


class Errand(eqxrl.AbstractEnv):
    """Naming the side shown pays 3 at first, and then 1. Each step may be cut off.

    At γ = 0.5 the later states are worth 2. That takes a cut which is bootstrapped from the final
    observation, and targets that leave out the first step's actions, which are illegal by then.
    """

    continuous: bool = False

    @property
    def action_space(self):
        return eqxrl.Box(-1, 1, ()) if self.continuous else eqxrl.Discrete(4)

    def observe(self, first, side):
        board = {"first": jnp.asarray(first, jnp.float32), "side": 1000 + jnp.float32(side)}
        mask = {} if self.continuous else {"action_mask": (jnp.arange(4) >= 2) == first}
        return {"board": board, "privileged_state": jnp.float32(side), **mask}

    def reset(self, key):
        state = jnp.bool(True), jax.random.bernoulli(key)
        return self.observe(*state), state

    def step(self, state, action, key):
        (first, side), (next_side, cut) = state, jax.random.bernoulli(key, shape=(2,))
        reward = (self.side_named(action) == side) * jnp.where(first, 3.0, 1.0)
        if not self.continuous:  # an illegal action makes the step invalid
            reward = jnp.where(self.observe(*state)["action_mask"][action], reward, jnp.nan)
        state = jnp.bool(False), next_side
        return eqxrl.EnvStep(self.observe(*state), state, reward, False, cut)

    def side_named(self, action):
        return action > 0 if self.continuous else action % 2 == 1


@pytest.fixture(params=[exhaustive(x) if x in VARIANTS else x for x in MORE_AGENTS], scope="module")
def agent(request):
    make = MORE_AGENTS[request.param]
    continuous = eqxrl.Box in make.func.acts_in and "discrete" not in request.param
    if continuous and issubclass(make.func, eqxrl.AbstractSoftAgent):
        make = functools.partial(make, target_entropy=-100)  # so that values have no entropy bonus
    if make.func is eqxrl.CrossQ:  # a small batch's statistics are noise, which the minimum keeps
        make = functools.partial(make, batch_size=256)
    return make(Errand(continuous), total_timesteps=STEPS, normalize_obs=True)


@pytest.fixture(scope="module")
def folder(agent, tmp_path_factory):
    return tmp_path_factory.mktemp(type(agent).__name__)


@pytest.fixture(scope="module")
def floats(agent):
    """The settings that can be swept in one program."""
    settings = settings_of(agent)
    idle = idle_settings(agent, {name: getattr(agent, name) for name in settings})
    traced = [name for name, each in settings.items() if each.traced and name not in idle]
    return [name for name in traced if getattr(agent, name) is not None]


@pytest.fixture(scope="module")
def options(agent, floats):
    """The agent as it is, and beside it a config for each float in which that is lower."""
    lowered = {name: getattr(agent, name) / 2 for name in floats} | {"max_grad_norm": 0.01}
    sweep = [{"lr": agent.lr}, *({name: value} for name, value in lowered.items())]
    return {"sweep": sweep, "block_width": len(sweep), "log_points": 8, "eval_episodes": 0}


@pytest.fixture(scope="module")
def runs(agent, folder, options):
    return eqxrl.run(agent, out=folder, keep_state=True, **options)


def test_learns_from_a_dict_under_masks_and_is_saved_whole(agent, runs, folder):
    assert_same_runs(loaded := eqxrl.load_runs(folder), runs)
    assert not any(run.metrics["invalid_steps"].any() for run in runs)
    assert all(np.isfinite(curve[-1]) for curve in runs[0, 0].metrics.values())
    for sides in [(False, True), (True, False)]:
        memory = None
        for first, side in zip((True, False), sides, strict=True):
            obs = agent.env.observe(first, side)
            del obs["privileged_state"]
            action, memory = loaded[0, 0].policy(obs, memory)
            assert agent.env.side_named(action) == side
            assert agent.env.continuous or obs["action_mask"][action]


def test_each_float_has_an_effect(floats, runs):
    assert {"lr", "gamma", "reward_scale"} < set(floats)
    usual, *others = runs
    for name, run in zip(floats, others, strict=True):
        assert run.status == "finished", name
        assert differ(run.policy._network, usual.policy._network), name


def kept_critics(agent, folder):
    like = jax.eval_shape(agent.init, KEY).learners.critics.network
    kept = KeptStates(folder, read_summary(folder)["id"]).part((0, 0), lambda path: True)
    leaves = [kept[f"learners/critics/network/{path}"] for path in leaves_by_path(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def later_value(agent, policy, critics):
    """What the agent makes of its best action in an episode's second step."""
    obs = agent.env.observe(False, True)
    _, memory = policy(agent.env.observe(True, True))
    (action, _), seen = policy(obs, memory), policy.normalizer(obs)
    if critics is not None:
        rows, actions = jax.tree.map(lambda leaf: leaf[None], (seen, action))
        continuous = agent.env.continuous
        values = blocks.critic_values(critics, rows, actions if continuous else None)[0][0]
        return values.mean() if continuous else values[action]
    output, _ = blocks.forward(policy.network, seen, memory)
    row = (output[0] if isinstance(output, tuple) else output)[action]
    if policy.categorical:
        return jax.nn.softmax(row) @ jnp.linspace(agent.v_min, agent.v_max, len(row))
    return row.mean()


def test_targets_follow_masks_and_bootstrap_from_the_final_observation(agent, runs, folder):
    critics = kept_critics(agent, folder) if agent.acts_in[0] is eqxrl.Box else None
    value = jax.jit(later_value)(agent, runs[0, 0].policy, critics)
    assert value == pytest.approx(2, abs=0.15)


def test_a_resume_changes_no_bit(agent, runs, options, tmp_path, monkeypatch):
    def interrupt(chunk):
        if chunk.step >= STEPS // 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("eqxrl.experiments.worker._CALL_SECONDS", 0)
    options, chunks = options | {"out": tmp_path}, []
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(agent, callback=interrupt, checkpoint_seconds=0, **options)
    assert_same_runs(eqxrl.run(agent, resume=True, callback=chunks.append, **options), runs)
    assert STEPS // 4 < chunks[0].step < STEPS
