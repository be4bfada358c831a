"""The settings files of purejaxql, and what the rest of PureJaxRL's family adds."""

import pytest
import yaml

import eqxrl
from eqxrl.agent import describe_agent
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.configure import known_settings
from eqxrl.cli.gather import gather
from eqxrl.purejaxrl.make_train import agent_from_config
from eqxrl.settings import values_of
from tests.helpers import python, request

LEAST = {
    "ENV_NAME": "Acrobot-v1",
    "TOTAL_TIMESTEPS": "1e4",
    "TOTAL_TIMESTEPS_DECAY": "1e4",
    "NUM_ENVS": 10,
    "NUM_STEPS": 16,
    "EPS_DECAY": 0.5,
    "NORM_TYPE": "layer_norm",
}
FULL = LEAST | {
    "ALG_NAME": "pqn",
    "ENV_KWARGS": {"dt": 0.1},
    "NUM_EPOCHS": 3,
    "EPS_START": 0.9,
    "EPS_FINISH": 0.1,
    "HIDDEN_SIZE": 32,
    "NUM_LAYERS": 3,
    "NORM_INPUT": False,
    "LAMBDA": 0.7,
    "Q_LAMBDA": True,
    "REW_SCALE": 0.5,
    "LR_LINEAR_DECAY": True,
    "TEST_DURING_TRAINING": True,
    "TEST_INTERVAL": 0.05,
    "TEST_NUM_ENVS": 16,
    "EPS_TEST": 0.0,
}


@pytest.fixture
def load(tmp_path):
    def load(settings, *words, agent=eqxrl.PQN):
        (tmp_path / "file.yaml").write_text(yaml.safe_dump(settings))
        asked = request(agent, f"config={tmp_path / 'file.yaml'}", *words)
        return asked.settings() | describe_agent(asked.agent) | values_of(asked.output)

    return load


@pytest.mark.parametrize("file", [FULL, {"NUM_ENVS": 1, "HYP_TUNE": False, "alg": FULL}])
def test_each_key_has_its_equivalent(file, load, caplog):
    expected = eqxrl.PQN(
        eqxrl.make_env("Acrobot-v1", dt=0.1),
        total_timesteps=10_000,
        num_envs=10,
        num_steps=16,
        update_epochs=3,
        epsilon_start=0.9,
        epsilon_finish=0.1,
        epsilon_anneal_fraction=0.5,
        hidden_sizes=(32, 32, 32),
        q_lambda=0.7,
        reward_scale=0.5,
    )
    wanted = describe_agent(expected) | {"eval_points": 20, "eval_episodes": 16}
    assert wanted.items() <= load(file).items()
    assert "bootstrap_truncation=false" in caplog.text


def test_what_is_left_out_is_as_in_purejaxql(load):
    got = load(LEAST | {"ENV_KWARGS": {}})
    assert (got["reward_scale"], got["anneal_lr"], got["hidden_sizes"]) == (1, False, [128, 128])
    got = load(LEAST | {"ENV_NAME": "Breakout-MinAtar", "ENV_KWARGS": None})
    assert (got["network"], got["hidden_sizes"]) == ("conv", [128])
    assert load({"ENV_NAME": "Acrobot-v1", "Q_LAMBDA": 1})["reward_scale"] == 0.1  # not its file


def test_exploration_keeps_its_own_horizon(load):
    # 31 iterations of 160 steps, and half of 62 to anneal over.
    assert load(LEAST | {"TOTAL_TIMESTEPS": 5000})["epsilon_anneal_fraction"] == 1


def test_typed_keys_are_read_along_with_the_file(load):
    assert load(FULL, "alg.HIDDEN_SIZE=8")["hidden_sizes"] == [8, 8, 8]
    assert load(FULL, "hidden_sizes=[5]", "alg.REW_SCALE=2")["reward_scale"] == 2
    assert load(FULL, "TOTAL_TIMESTEPS=800", "TOTAL_TIMESTEPS_DECAY=800")["total_timesteps"] == 800
    assert load(FULL, "TEST_DURING_TRAINING=false")["eval_points"] == 0
    assert load(FULL | {"NORM_INPUT": True}, "NORM_INPUT=false")


SHORT = LEAST | {"TOTAL_TIMESTEPS": 5000}


def gathered(folder, settings, words="", agent=eqxrl.PPO):
    (folder / "file.yaml").write_text(yaml.safe_dump(settings))
    typed = parse_words([f"config={folder / 'file.yaml'}", *words.split()])
    return gather(agent.__name__.lower(), known_settings(agent), typed)


@pytest.mark.parametrize(
    ("word", "fraction"),
    [("EPS_DECAY=0.2", 0.4), ("TOTAL_TIMESTEPS=10000", 0.5), ("NUM_ENVS=200", 1.5)],
)
def test_a_horizon_holds_when_a_key_is_typed(word, fraction, tmp_path):
    typed = gathered(tmp_path, SHORT, word, eqxrl.PQN)
    assert float(typed["epsilon_anneal_fraction"]) == fraction


def test_schedules_that_span_a_file_s_run_stretch_unless_their_horizon_is_typed(load, caplog):
    assert load(LEAST, "total_timesteps=5000")["epsilon_anneal_fraction"] == 0.5
    assert "To keep their length, give TOTAL_TIMESTEPS_DECAY too" in caplog.text
    held = load(LEAST, "total_timesteps=5000", "TOTAL_TIMESTEPS_DECAY=1e4")
    assert held["epsilon_anneal_fraction"] == 1


@pytest.mark.parametrize(
    ("sweep", "words", "message"),
    [
        (None, ["anneal_lr=true"], "Make them equal"),
        (None, ["NUM_ENVS=16,32"], "num_envs must be one value"),
        (None, ["epsilon_anneal_fraction=0.1"], "and no epsilon_anneal_fraction"),
        ([{"EPS_DECAY": 0.2}], [], "epsilon_anneal_fraction must be one value"),
        ([{"TOTAL_TIMESTEPS": 800}], [], "total_timesteps must be one value"),
        ([{"TOTAL_TIMESTEPS_DECAY": 800}], [], "TOTAL_TIMESTEPS_DECAY cannot be swept"),
        ({"TOTAL_TIMESTEPS_DECAY": [800, 900]}, [], "TOTAL_TIMESTEPS_DECAY cannot be swept"),
        ([{"HIDDEN_SIZE": 8}], [], "HIDDEN_SIZE cannot be swept. Sweep hidden_sizes"),
    ],
)
def test_what_a_horizon_or_a_sweep_rules_out_is_refused(sweep, words, message, load):
    with pytest.raises(eqxrl.InputError, match=message):
        load(SHORT | ({"sweep": sweep} if sweep else {}), *words)


def test_sizes_and_defaults_follow_the_merged_keys(tmp_path):
    minatar = gathered(tmp_path, LEAST, "env=Breakout-MinAtar HIDDEN_SIZE=8", eqxrl.PQN)
    assert (minatar["hidden_sizes"], "network" in minatar) == ([8, 8], False)
    assert gathered(tmp_path, LEAST, "env=Breakout-MinAtar", eqxrl.PQN)["network"] == "conv"
    assert gathered(tmp_path, {"ENV_NAME": "CartPole-v1"}, "DPO_BETA=1")["objective"] == "dpo"
    file = {"objective": "clip", "DPO_BETA": 1}
    assert gathered(tmp_path, file, "ENV_NAME=CartPole-v1 DPO_ALPHA=1")["objective"] == "clip"


HOPPER = {"env": "brax/hopper", "env_params.backend": "positional"}


@pytest.mark.parametrize(
    ("file", "words", "expected"),
    [
        (
            {"ENV_NAME": "hopper", "ENV_KWARGS": {"backend": "spring"}},
            "ENV_NAME=hopper",
            HOPPER | {"env_params.backend": "spring"},
        ),
        ({"ENV_NAME": "ant"}, "env=hopper", HOPPER),
        (
            {"sweep": {"ENV_NAME": ["hopper", "ant"]}},
            "",
            {"sweep.env": ["brax/hopper", "brax/ant"], "env_params.backend": "positional"},
        ),
        ({"LR": 1}, "ENV_NAME=hopper,swimmer", {"sweep": [HOPPER, {"env": "brax/swimmer"}]}),
        (
            {"sweep": [{"ENV_NAME": "hopper"}, {"ENV_NAME": "brax/ant"}]},
            "",
            {"sweep": [HOPPER, {"env": "brax/ant"}]},
        ),
    ],
)
def test_each_brax_env_gets_its_back_end_wherever_it_is_named(file, words, expected, tmp_path):
    values = gathered(tmp_path, file, words)
    assert {key: x for key, x in values.items() if key not in ("config", "lr")} == expected


@pytest.mark.parametrize(
    "change",
    [
        {"NUM_RNN_LAYERS": 2},
        {"ALG_NAME": "pqn_vdn"},
        {"ALG_NAME": "ppo"},
        {"EPS_TEST": 0.01},
        {"TOTAL_TIMESTEPS_DECAY": "1e5"},
        {"Q_LAMBDA": False},
        {"HYP_TUNE": True},
        {"HIDDEN_SIZE": "wide"},
        {"NUM_CRITICS": 2},
        {"ENV_KWARGS": 3},
    ],
    ids=str,
)
def test_what_eqxrl_lacks_is_refused_by_name(change, load):
    with pytest.raises(eqxrl.InputError, match=next(iter(change))):
        load(FULL | change)


def test_its_recurrent_and_craftax_files_are_read(load, caplog):
    recurrent = {"ALG_NAME": "pqn_rnn", "MEMORY_WINDOW": 4, "ADD_LAST_ACTION": True}
    norms = {"NORM_INPUT": True, "NORM_TYPE": "batch_norm", "NUM_MINIBATCHES": 1}
    got = load(FULL | recurrent | norms | {"NUM_RNN_LAYERS": 1, "TEST_NUM_STEPS": 100})
    names = ("memory", "memory_window", "add_last_action", "normalize_input", "norm")
    assert [got[name] for name in names] == ["lstm", 4, True, True, "batch"]
    assert "TEST_NUM_STEPS" in caplog.text
    one_step = load(FULL | norms | {"Q_LAMBDA": False, "NUM_EPOCHS": 1, "NORM_TYPE": "none"})
    assert (one_step["q_lambda"], one_step["norm"], one_step["memory"]) == (0, "none", None)


def test_make_train_takes_env_kwargs_and_refuses_pqn():
    config = {"ENV_NAME": "CartPole-v1", "ENV_KWARGS": {"gravity": 3}, "env_params": {"tau": 1}}
    params = agent_from_config(config).env.params
    assert (params["gravity"], params["tau"]) == (3, 1)
    with pytest.raises(eqxrl.InputError, match="is a key of purejaxql"):
        eqxrl.make_train(FULL)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ENV_NAME=hopper", {"env": "brax/hopper", "env_params.backend": "positional"}),
        ("ENV_NAME=ant ENV_KWARGS.backend=mjx", {"env": "brax/ant", "env_params.backend": "mjx"}),
        ("env=hopper,CartPole-v1,brax/ant", {"env": "brax/hopper,CartPole-v1,brax/ant"}),
        ("ENV_NAME=Navix-DoorKey-5x5-v0", {"env": "navix/Navix-DoorKey-5x5-v0"}),
        ("env=Craftax-Symbolic-v1", {"env": "craftax/Craftax-Symbolic-v1"}),
    ],
)
def test_a_bare_name_finds_its_suite(words, expected):
    assert gather("ppo", known_settings(eqxrl.PPO), parse_words(words.split())) == expected


def test_a_name_of_gymnax_or_a_wrong_one_imports_no_suite():
    script = """
import sys, eqxrl
from eqxrl.envs.suites.gymnax import gymnax_names
from eqxrl.envs.registry import SUITES, full_name
assert list(map(full_name, gymnax_names())) == gymnax_names()
assert eqxrl.check_env("CartPol-v1")
assert not {suite.package for suite in SUITES.values()} & set(sys.modules)
"""
    python("-c", script)
