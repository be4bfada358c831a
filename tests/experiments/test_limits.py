"""What is endless or far too large is refused by name, before the work that it would take."""

from pathlib import Path

import pytest

import eqxrl
from eqxrl.agent import describe_agent
from eqxrl.experiments.sweep import expand, spot_checks
from eqxrl.storage.files import read_bytes
from tests.helpers import KEY
from tests.toy_envs import Match


def test_a_file_that_never_ends_is_refused(command):
    status, _, err = command("ppo config=/dev/zero")
    assert (status, "/dev/zero is too long" in err) == (2, True)
    with pytest.raises(eqxrl.InputError, match="/dev/zero is too long"):
        read_bytes(Path("/dev/zero"))  # as for the reference of `compare`


@pytest.mark.parametrize(
    "words",
    ["ppo num_envs=1e9", "ppo num_steps=1e9", "dqn num_envs=1e9 buffer_size=2e9"],
)
def test_an_iteration_of_billions_of_steps_is_refused(words, command):
    status, _, err = command(f"{words} recipe=none total_timesteps=1e12")
    assert (status, "Lower num_envs" in err) == (2, True)


def test_train_refuses_a_billion_envs_too():
    with pytest.raises(eqxrl.InputError, match="128,000,000,000 env steps"):
        eqxrl.train(eqxrl.PPO("CartPole-v1", num_envs=10**9, total_timesteps=10**12), KEY)


@pytest.fixture
def made(monkeypatch):
    """The agents that have been made of configs."""
    made = []

    def counted(agent, **options):
        assert len(made) < 200
        made.append(agent)
        return describe_agent(agent, **options)

    monkeypatch.setattr("eqxrl.experiments.sweep.describe_agent", counted)
    return made


RATES = [1e-6 * (1 + at) for at in range(1000)]
SHARES = [at / 100 for at in range(100)]


@pytest.mark.parametrize(
    ("sweep", "phrase"),
    [
        ({"hidden_sizes": [[10**6, 10**6 + x] for x in range(100)]}, "One run needs at least"),
        ({"gamma": [*SHARES[:49], 2, *SHARES[50:]]}, "gamma=2"),
        ({"gamma": [*SHARES[:99], 0]}, "twice"),
        ({"num_minibatches": [1, 7, 2], "gamma": SHARES[:33]}, "num_minibatches=7"),
    ],
    ids=["too large", "one value out of range", "a value twice", "a pair that does not fit"],
)
def test_100_000_impossible_configs_are_refused_before_they_are_made(sweep, phrase, made, command):
    sweep = sweep | {"lr": RATES}
    with pytest.raises(eqxrl.InputError, match=phrase):
        eqxrl.run(eqxrl.PPO("CartPole-v1"), sweep=sweep)
    axes = (f"{name}=choice({','.join(map(str, sweep[name]))})".replace(" ", "") for name in sweep)
    status, _, err = command(f"ppo {' '.join(axes)}")
    assert (status, phrase in err) == (2, True)


def test_the_curves_of_100_000_configs_must_fit(made):
    agent = eqxrl.PPO("CartPole-v1", total_timesteps=10**9)
    with pytest.raises(eqxrl.InputError, match="Keeping log_points=1000000 for every run"):
        eqxrl.run(agent, sweep={"lr": RATES, "gamma": SHARES}, log_points=10**6)


def test_the_configs_that_stand_for_a_sweep_have_each_value_of_a_switch():
    configs = expand([{"lr": lr, "double": lr == RATES[7]} for lr in RATES], eqxrl.DQN, None, 0, 1)
    assert configs[7] in spot_checks(configs, eqxrl.DQN)
    assert not spot_checks(configs[:100], eqxrl.DQN)


def test_a_sweep_over_a_float_that_nothing_reads_is_refused():
    class Heedless(eqxrl.PPO):
        bonus: float = 0.0

    with pytest.raises(eqxrl.InputError, match="bonus is swept, but nothing reads it"):
        eqxrl.run(Heedless("CartPole-v1"), sweep={"bonus": [0, 1]})


def test_a_float_is_swept_with_the_switch_that_turns_it_on():
    class Ablated(eqxrl.PPO):
        use_bonus: bool = False
        bonus: float = 0.0

        def step(self, state, iteration, key):
            state, report = super().step(state, iteration, key)
            metrics = {"bonus": self.bonus if self.use_bonus else 0.0}
            return state, eqxrl.Report(report.episodes, metrics)

    agent = Ablated(Match(), total_timesteps=32, num_envs=2, num_steps=16, hidden_sizes=())
    runs = eqxrl.run(agent, sweep={"use_bonus": [False, True], "bonus": [1, 2]}, eval_episodes=0)
    assert [run.metrics["bonus"][-1] for run in runs] == [0, 0, 1, 2]
