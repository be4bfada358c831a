import pytest

import eqxrl
from eqxrl.agent import describe_agent
from tests.helpers import ROOT, request

CLEAN = """\
env: Acrobot-v1
lr: 0.001
total_timesteps: 5120
anneal_lr: false
hidden_sizes: [8, 8]
env_params:
  dt: 0.1
"""
JSON = """{
\t"env": "Acrobot-v1", "lr": 1e-3, "total_timesteps": 5120.0, "anneal_lr": false,
\t"hidden_sizes": [8, 8], "env_params": {"dt": 0.1}
}"""


def load(path, *words):
    return describe_agent(request(eqxrl.PPO, f"config={path}", *words).agent)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  # café\n").encode(),
        CLEAN.replace(": ", ":\t").replace("  ", "\t").replace("\n", "\t\n\t\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("0.001", "1e-3").replace("5120", "5_120").replace("false", "No").encode(),
        CLEAN.replace("0.001", '"1e-3"').replace("5120", "5120.0").encode(),
        CLEAN.replace("[8, 8]", "\n- 8\n- 8").replace(":\n  dt", ".dt").encode(),
        (CLEAN + "# a remark\n" * 10**4).encode(),
        JSON.encode(),
        JSON.encode("utf-8-sig"),
        JSON.encode("utf-16"),
        f"// tuned\n{JSON}".replace("1e-3,", "1e-3, /* café */").encode("utf-16"),
    ],
    ids=lambda content: str(content[:20]),
)
def test_a_file_as_people_save_it_gives_the_clean_result(content, tmp_path):
    (tmp_path / "settings").write_bytes(content)
    env = eqxrl.make_env("Acrobot-v1", dt=0.1)
    agent = eqxrl.PPO(env, lr=1e-3, total_timesteps=5120, anneal_lr=False, hidden_sizes=(8, 8))
    assert load(tmp_path / "settings") == describe_agent(agent)


def test_the_command_line_wins_over_the_file(tmp_path):
    (tmp_path / "settings.yaml").write_text(CLEAN)
    settings = load(tmp_path / "settings.yaml", "LR=0.5", "env_params.DT=0.3")
    assert (settings["lr"], settings["env_params"]["dt"], settings["anneal_lr"]) == (
        0.5,
        0.3,
        False,
    )


def test_a_file_s_env_parameters_go_with_its_env(tmp_path, caplog):
    path = tmp_path / "settings.yaml"
    path.write_text("env: Acrobot-v1\nenv_params: {max_steps_in_episode: 7}")
    assert load(path, "env=acrobot-v1")["env_params"]["max_steps_in_episode"] == 7
    assert not caplog.text
    assert load(path, "env=CartPole-v1")["env_params"]["max_steps_in_episode"] == 500
    assert "env_params are those of Acrobot-v1" in caplog.text


def test_a_file_of_format_2_keeps_its_support_only_where_a_config_has_one():
    stored = f"config={ROOT}/tests/fixtures/format-2/begun/rainbow/config.yaml"
    assert request(eqxrl.Rainbow, stored).agent.v_min is None
    both = request(eqxrl.Rainbow, stored, "distributional=false,true")
    assert [variant.agent.v_min for variant in both.variants] == [None, -100]
    with pytest.raises(eqxrl.InputError, match=r"v_min=-5\.0: would have no effect"):
        request(eqxrl.Rainbow, stored, "v_min=-5")


ALIASES = "hidden_sizes:\n- &0 [1, 1]\n" + "".join(f"- &{i + 1} [*{i}, *{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "No such file"),
        ("", "must hold settings"),
        ("lr=0.1", "key: value"),
        ("lr: 0.1  # café", "not UTF-8"),
        ("lr: [0.1", "not valid YAML or JSON"),
        ("lr: 0.1\nLR: 0.2", "lr is set twice, to 0.1 and to 0.2"),
        ('{"lr": 0.1, "lr": 0.2}', "lr is set twice"),
        ("lr: 0.1\nsweep: {lr: [1, 2]}", "lr is set to 0.1, and is also under sweep"),
        ("env: Acrobot-v1\nENV_NAME: CartPole-v1", "env is set twice"),
        ("sweep: [1, 2]", "a list of configs"),
        ("env_params: {gravity: '9,81'}", "9,81 has a comma"),
        ('{"ent_coef": 0,01}', "ends in ,01"),
        ("lr: {}", "lr has no value"),
        ("lr: 0.1\nconfig: {gamma: 0.9}", "lr is outside config"),
        ("lrr: 0.1", "Did you mean 'lr'"),
        ("agent: dqn", "for dqn, not ppo"),
        ("lr: " + "[" * 5000 + "]" * 5000, "nested at most"),
        ("lr: &a [*a]", "aliases"),
        (ALIASES, "aliases"),
        ("// long\n{" + "lr: 1,\n" * 10**5 + "}", "must be plain JSON"),
        ("lr: " + "[" * 10**5 + "]" * 10**5, "nest"),
        ("lr: " + "1" * 10**5, "lr is over 32,768 characters"),
        ("#" * 2**21, "at most 1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_by_name(content, phrase, command, tmp_path):
    path = tmp_path / "settings.yaml"
    if content is not None:
        path.write_text(content, "cp1252")
    status, _, err = command(f"ppo config={path} out={tmp_path / 'run'}")
    assert status == 2
    assert str(path) in err
    assert phrase in err
    assert not (tmp_path / "run").exists()
