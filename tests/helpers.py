import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.monitoring
import numpy as np
import pytest

import eqxrl
from eqxrl.agent import agent_name
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.configure import configure, known_settings
from eqxrl.cli.gather import gather

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
# For a process that compiles as a user's does. The suite's own flags compile four times quicker.
OPTIMISED = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=1"}

_SMALL_OFF_POLICY = {
    "total_timesteps": 12_800,
    "num_envs": 8,
    "lr": 0.01,
    "anneal_lr": True,
    "gamma": 0.5,
    "hidden_sizes": (16,),
    "buffer_size": 1000,
    "batch_size": 32,
    "learning_starts": 400,
    "training_interval": 8,
    "tau": 0.05,
}

# Every agent, at a size that learns a toy in a moment. The contract suite runs over this table.
SMALL_AGENTS = {
    "ppo": functools.partial(
        eqxrl.PPO,
        total_timesteps=12_800,
        num_envs=8,
        num_steps=16,
        lr=0.01,
        gamma=0.5,
        hidden_sizes=(16,),
    ),
    "dqn": functools.partial(
        eqxrl.DQN,
        total_timesteps=12_800,
        num_envs=8,
        lr=0.01,
        anneal_lr=True,
        gamma=0.5,
        hidden_sizes=(16,),
        buffer_size=1000,
        batch_size=32,
        learning_starts=400,
        target_update_interval=100,
        epsilon_anneal_time=4000,
    ),
    "pqn": functools.partial(
        eqxrl.PQN,
        total_timesteps=12_800,
        num_envs=8,
        num_steps=16,
        num_minibatches=4,
        lr=0.01,
        gamma=0.5,
        hidden_sizes=(16,),
        reward_scale=1,
        epsilon_finish=0.05,
    ),
    "sac": functools.partial(eqxrl.SAC, **_SMALL_OFF_POLICY, initial_temperature=1e-3),
    # An actor that moves before its critics know anything sticks at one bound in many seeds.
    "td3": functools.partial(eqxrl.TD3, **_SMALL_OFF_POLICY, policy_delay=8, exploration_noise=0.3),
}
SMALL_AGENTS["recurrent_ppo"] = functools.partial(SMALL_AGENTS["ppo"], memory="gru", memory_size=8)

# Those that are a loss and a network on the same loops. `test_contract_further.py` runs over these.
_SMALL_Q = SMALL_AGENTS["dqn"].keywords
_NOISY_Q = {name: value for name, value in _SMALL_Q.items() if "epsilon" not in name}
_SOFT = SMALL_AGENTS["sac"].keywords
_SUPPORT = {"v_min": -1, "v_max": 8, "num_atoms": 19}
MORE_AGENTS = {
    "c51": functools.partial(eqxrl.C51, **_SMALL_Q, **_SUPPORT),
    "qrdqn": functools.partial(eqxrl.QRDQN, **_SMALL_Q, num_quantiles=8),
    "iqn": functools.partial(eqxrl.IQN, **_SMALL_Q | {"hidden_sizes": (16, 16)}, num_quantiles=8),
    "rainbow": functools.partial(eqxrl.Rainbow, **_NOISY_Q, **_SUPPORT),
    "recurrent_pqn": functools.partial(SMALL_AGENTS["pqn"], memory="gru"),
    "discrete_sac": functools.partial(eqxrl.SAC, **_SOFT, target_entropy=0.05),
    "droq": functools.partial(eqxrl.SAC, **_SOFT, dropout=0.01, layer_norm=True, num_critics=3),
    "simba": functools.partial(
        eqxrl.SAC, **_SOFT, network="simba", normalize_obs=True, critic_hidden_sizes=(8,)
    ),
    "tqc": functools.partial(eqxrl.TQC, **_SOFT, num_quantiles=5, dropped_quantiles=1),
    "crossq": functools.partial(eqxrl.CrossQ, **_SOFT | {"tau": None}, critic_hidden_sizes=(32,)),
    "prioritized_dqn": functools.partial(
        SMALL_AGENTS["dqn"], prioritized=True, loss="huber", munchausen=True
    ),
    "prioritized_td3": functools.partial(SMALL_AGENTS["td3"], prioritized=True, n_step=2),
}

# Their own warnings, such as Brax's that it is not maintained.
suites_may_warn = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def slow(*values):
    """A case of `parametrize` that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """A slow case of `parametrize` that `.ci/run` leaves out."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def slow_except(names, *quick):
    return [name if name in quick else slow(name) for name in names]


def arrays(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def assert_identical(first, second):
    for one, other in zip(arrays(first), arrays(second), strict=True):
        np.testing.assert_array_equal(one, other)


def assert_same_runs(first, second):
    assert (first.configs, first.seeds) == (second.configs, second.seeds)
    for one, other in zip(first, second, strict=True):
        assert (one.settings, one.eval_return) == (other.settings, other.eval_return)
        assert_identical((one.policy, one.metrics), (other.policy, other.metrics))


def request(agent_class, *words):
    """What the command line makes of these words, short of training."""
    values = gather(agent_name(agent_class), known_settings(agent_class), parse_words(words))
    return configure(agent_class, values)


def differ(first, second):
    return any(
        not np.array_equal(one, other, equal_nan=True)
        for one, other in zip(arrays(first), arrays(second), strict=True)
    )


def pick(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA is asked for."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python(*words, cwd=ROOT, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done
