"""A file or a run folder from someone else runs no code, and reaches nothing outside itself."""

import json
import os
import shlex
import shutil
import sys

import pytest

import eqxrl
from eqxrl.cli import training
from tests.helpers import KEY, assert_same_runs, request

SMALL = "recipe=none total_timesteps=64 num_envs=2 num_steps=16 hidden_sizes=[] eval_episodes=0"
AGENT = eqxrl.PPO("CartPole-v1", total_timesteps=64, num_envs=2, num_steps=16, hidden_sizes=())
NAME = "gymnasium/their_envs:CartPole-v1"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    def interrupt(chunk):
        raise KeyboardInterrupt

    root = tmp_path_factory.mktemp("made")
    eqxrl.run(AGENT, out=root / "finished", eval_episodes=0, keep_state=True, snapshots=1)
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, out=root / "unfinished", eval_episodes=0, callback=interrupt)
    return root


@pytest.fixture
def finished(made, tmp_path):
    return shutil.copytree(made / "finished", tmp_path / "finished")


@pytest.fixture
def unfinished(made, tmp_path):
    return shutil.copytree(made / "unfinished", tmp_path / "unfinished")


@pytest.fixture
def was_imported(tmp_path, monkeypatch):
    (tmp_path / "their_envs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: "their_envs" in sys.modules
    sys.modules.pop("their_envs", None)


def edit(path, change):
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def contents(folder):
    return {x: x.read_bytes() if x.is_file() else None for x in folder.rglob("*")}


def test_no_command_imports_a_module_that_a_folder_names(command, tmp_path, was_imported):
    folder = tmp_path / "run"
    assert command(f"ppo env={NAME} {SMALL} keep_state=true out={folder}")[0] == 0
    del sys.modules["their_envs"]
    lines = [
        f"evaluate {folder} episodes=1",
        f"ppo config={folder}/config.yaml out={tmp_path}/again",
        f"resume {folder} total_timesteps=128",
    ]
    for line in [*lines, f"render {folder}"]:
        status, _, err = command(line)
        assert (status, err.endswith(f" env={NAME}\n"), was_imported()) == (2, True, False), line
    assert eqxrl.load_runs(folder)[0, 0].policy
    eqxrl.train(AGENT, KEY, start_from=folder)
    assert not was_imported()
    for line in lines:
        assert command(f"{line} env={NAME}")[0] == 0, line


@pytest.mark.parametrize(
    ("text", "word"),
    [
        (f"ENV_NAME: {NAME}", f"env={NAME}"),
        (f"eval_env: {NAME}", f"eval_env={NAME}"),
        (f"env: choice(CartPole-v1,{NAME})", f"env=choice(CartPole-v1,{NAME})"),
        (f"sweep:\n  env: [CartPole-v1, '{NAME}']", f"env=CartPole-v1,{NAME}"),
        (f"sweep:\n- env: CartPole-v1\n- env: {NAME}\n  lr: 1", f"env=CartPole-v1,{NAME}"),
    ],
)
def test_a_settings_file_names_no_module_until_that_is_typed(text, word, tmp_path, was_imported):
    (path := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(eqxrl.InputError) as refusal:
        request(eqxrl.PPO, f"config={path}")
    assert (shlex.split(str(refusal.value))[-1], was_imported()) == (word, False)
    assert len(request(eqxrl.PPO, f"config={path}", word).variants) == 1 + word.count(",")
    assert was_imported()


def test_a_folder_chooses_no_upload_and_no_address(finished, unfinished, command, monkeypatch):
    theirs = {"wandb_mode": "offline", "wandb_entity": "them", "wandb_project": "theirs"}
    hosts = {"cluster": "slurm", "out": "elsewhere"}
    edit(unfinished / "checkpoint/plan.json", lambda plan: plan["output"].update(theirs | hosts))
    with (finished / "config.yaml").open("a") as config:
        config.writelines(f"{name}: {value}\n" for name, value in (theirs | hosts).items())

    def outputs(line):
        with pytest.raises(StopIteration) as stop:
            command(line)
        output = stop.value.value.output
        assert stop.value.value.out.name != "elsewhere"
        return output.wandb_mode, output.wandb_entity, output.wandb_project

    def stop_short(request):
        raise StopIteration(request)

    monkeypatch.setattr(training, "Job", stop_short)
    for line in (f"resume {unfinished}", f"ppo config={finished}/config.yaml"):
        assert outputs(line) == ("disabled", None, None)
        assert outputs(f"{line} wandb_mode=offline wandb_entity=me") == ("offline", "me", None)


def test_a_path_that_a_folder_names_must_be_typed(finished, unfinished, command):
    edit(unfinished / "checkpoint/plan.json", lambda x: x["settings"].update(start_from="/a/b"))
    status, _, err = command(f"resume {unfinished}")
    assert (status, err.endswith("to the command: start_from=/a/b\n")) == (2, True)

    def name_a_file(summary):
        summary["runs"][0]["settings"]["env_params"]["xml_file"] = "/a/b.xml"

    edit(finished / "summary.json", name_a_file)
    status, _, err = command(f"evaluate {finished}")
    assert (status, err.endswith("to the command: env_params.xml_file=/a/b.xml\n")) == (2, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda summary: summary["runs"][0].update(policy="../other.safetensors"),
        lambda summary: summary["runs"][0].update(policy="policies/../../other.safetensors"),
        lambda summary: summary["runs"][0].update(policy="/other.safetensors"),
        lambda summary: summary.update(id="../../other"),
        lambda summary: summary["settings"].update(seeds=10**12),
        lambda summary: summary["settings"].update(sweep={x: [0] * 100 for x in "abcdef"}),
    ],
)
def test_a_summary_that_leads_elsewhere_or_has_no_end_is_refused(finished, change):
    edit(finished / "summary.json", change)
    with pytest.raises(eqxrl.InputError, match=r"summary\.json is damaged"):
        eqxrl.load_runs(finished)


@pytest.mark.parametrize(
    "part", ["summary.json", "metrics.csv", "policies", "states/config0-seed0.safetensors"]
)
def test_no_link_is_followed(finished, part, command, tmp_path):
    (finished / part).rename(tmp_path / "outside")
    (finished / part).symlink_to(tmp_path / "outside")
    for line in ("evaluate {}", "resume {} total_timesteps=128", "ppo config={}/config.yaml"):
        status, _, err = command(line.format(finished))
        assert (status, f"{finished / part} is a link" in err) == (2, True), line


def test_a_pipe_is_not_waited_for(finished):
    (finished / "metrics.csv").unlink()
    os.mkfifo(finished / "metrics.csv")
    with pytest.raises(eqxrl.InputError, match=r"metrics\.csv is a pipe"):
        eqxrl.load_runs(finished)


def test_a_folder_may_be_named_by_a_link_and_hold_the_user_s_own(finished, tmp_path):
    (finished / "notes").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to(finished)
    assert_same_runs(eqxrl.load_runs(tmp_path / "latest"), eqxrl.load_runs(finished))


@pytest.mark.parametrize("part", ["checkpoint", "tensorboard", "wandb", ".lock"])
def test_a_new_run_writes_through_no_link(part, tmp_path):
    for name in ("run", "mine"):
        (tmp_path / name).mkdir()
    (tmp_path / "run" / part).symlink_to(tmp_path / "mine")
    with pytest.raises(eqxrl.InputError, match=f"{part} is a link"):
        eqxrl.run(AGENT, out=tmp_path / "run", eval_episodes=0)


def test_an_extension_that_was_half_moved_is_read_in_place(made, finished, command, tmp_path):
    assert command(f"resume {finished} total_timesteps=128")[0] == 0
    whole = shutil.copytree(finished, tmp_path / "whole")
    (finished / ".extended").mkdir()
    for name in ("policies", "states", "summary.json"):
        (finished / name).rename(finished / ".extended" / name)
    shutil.copytree(made / "finished/policies", finished / "policies")
    shutil.copy(made / "finished/summary.json", finished)

    before = contents(finished)
    assert_same_runs(eqxrl.load_runs(finished), eqxrl.load_runs(whole))
    eqxrl.train(AGENT, KEY, start_from=finished)
    assert contents(finished) == before
    assert command(f"resume {finished}")[0] == 0
    assert not (finished / ".extended").exists()
    assert_same_runs(eqxrl.load_runs(finished), eqxrl.load_runs(whole))


def test_an_extension_s_files_do_not_move_through_a_link(finished, command, tmp_path):
    for folder in (tmp_path / "mine", finished / ".extended/door"):
        folder.mkdir(parents=True)
        (folder / "thesis.tex").write_text(folder.name)
    (finished / "door").symlink_to(tmp_path / "mine")
    eqxrl.load_runs(finished)
    status, _, err = command(f"resume {finished}")
    assert (status, "door is a link" in err) == (2, True)
    assert (tmp_path / "mine/thesis.tex").read_text() == "mine"


def test_a_folder_with_a_parameter_that_its_env_never_reads_is_played(finished, command):
    edit(
        finished / "summary.json",
        lambda x: x["runs"][0]["settings"]["env_params"].update(masscart=2),
    )
    assert command(f"evaluate {finished} episodes=1")[0] == 0
