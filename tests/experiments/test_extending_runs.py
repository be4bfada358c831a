"""Folders that continue: extensions, warm starts, snapshots, and reading one while it trains."""

import dataclasses
import json
import shutil
import signal

import numpy as np
import pytest

import eqxrl
from eqxrl.storage.files import FORMAT, read_arrays
from tests.helpers import ROOT, SMALL_AGENTS, assert_identical, assert_same_runs, differ, python
from tests.toy_envs import ContinuousMatch, Plateau

OPTIONS = {"seeds": 3, "block_width": 2, "log_points": 8, "eval_points": 4, "eval_episodes": 2}
DQN = SMALL_AGENTS["dqn"](Plateau(), total_timesteps=3200, anneal_lr=False, normalize_obs=True)
PPO = SMALL_AGENTS["ppo"](Plateau(), total_timesteps=1024, anneal_lr=False, normalize_reward=True)


def longer(agent, times=2):
    return dataclasses.replace(agent, total_timesteps=times * agent.total_timesteps)


def run(agent, out, **options):
    return eqxrl.run(agent, out=out, **OPTIONS | {"snapshots": 2} | options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def states(folder):
    return [read_arrays(path, "state", FORMAT)[0] for path in sorted(folder.glob("states/*"))]


def stop_at(step):
    def stop(chunk):
        if chunk.step >= step:
            raise KeyboardInterrupt

    return stop


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    run(DQN, folder := tmp_path_factory.mktemp("kept"), keep_state=True)
    return folder


@pytest.fixture
def folder(kept, tmp_path):
    return shutil.copytree(kept, tmp_path / "run")


@pytest.mark.parametrize(
    "agent", [PPO, pytest.param(DQN, marks=pytest.mark.slow)], ids=["ppo", "dqn"]
)
def test_an_extension_ends_as_an_unbroken_run(agent, tmp_path, caplog):
    half = agent.total_timesteps
    first = run(agent, tmp_path / "a", keep_state=True)
    extended = run(longer(agent), tmp_path / "a", resume=True)
    unbroken = run(longer(agent), tmp_path / "b", keep_state=True)
    assert len(states(tmp_path / "a")) == 3
    assert_identical(states(tmp_path / "a"), states(tmp_path / "b"))
    for before, after, whole in zip(first, extended, unbroken, strict=True):
        assert_identical((after.policy, after.eval_return), (whole.policy, whole.eval_return))
        assert after.steps.tolist() == [*before.steps, *whole.steps[4:]]
        for name, curve in after.metrics.items():
            np.testing.assert_array_equal(curve, [*before.metrics[name], *whole.metrics[name][4:]])
        assert list(after.snapshots) == [half // 2, half, 2 * half]
        assert_identical(after.snapshots[half], before.policy)
        assert after.pooled(2)[0].tolist() == [half, 2 * half]
    assert not {"extension", ".extended", "checkpoint"} & {*(x.name for x in tmp_path.glob("a/*"))}
    assert f"as in a run of {2 * half:,} steps, from 50% of the way" in caplog.text


@pytest.mark.slow
def test_a_shortened_schedule_is_kept_through_two_extensions(tmp_path):
    sizes = {"num_envs": 2, "hidden_sizes": (), "buffer_size": 16, "batch_size": 4}
    found = set()
    for steps in (1000, 2000, 3000):
        agent = eqxrl.DQN(Plateau(), total_timesteps=steps, **sizes)
        [each] = eqxrl.run(agent, out=tmp_path, resume=True, keep_state=True, eval_episodes=0)
        assert each.steps[-1] == steps
        found.add(each.settings["learning_starts"])
    assert len(found) == 1
    assert agent.learning_starts not in found


def test_an_extension_leaves_earlier_readers_their_policy_and_users_their_files(tmp_path, caplog):
    first = run(PPO, tmp_path, keep_state=True, tensorboard=True)
    read_before = eqxrl.load_runs(tmp_path)
    (own := tmp_path / "tensorboard/events.out.tfevents.1.mine").touch()
    run(longer(PPO), tmp_path, resume=True, tensorboard=True)
    assert_identical(read_before[0, 0].policy, first[0, 0].policy)
    assert "not the policy" not in caplog.text
    assert own.exists()
    assert len(list(tmp_path.glob("tensorboard/*/seed0/*"))) == 1


WORDS = (
    "ppo total_timesteps=512 num_envs=4 num_steps=16 hidden_sizes=[4] eval_episodes=1 recipe=none"
)
KILLED = """
import signal, sys, eqxrl
def kill(event, arguments):
    if event == "os.rename" and sys.argv[1] in str(arguments[0]):
        signal.raise_signal(signal.SIGKILL)
sys.addaudithook(kill)
eqxrl.main(argv=sys.argv[2:])
"""


@pytest.mark.slow
def test_a_kill_during_an_extension_loses_nothing(command, tmp_path, caplog):
    killed, calm = tmp_path / "killed", tmp_path / "calm"
    assert command(f"{WORDS} keep_state=true checkpoint_seconds=0 out={killed}")[0] == 0
    before = contents(shutil.copytree(killed, calm))
    assert command(f"resume {calm} total_timesteps=1024")[0] == 0
    assert "as in a run of 1,024 steps, from 50% of the way" in caplog.text

    def kill_at(name, *words):
        done = python("-c", KILLED, name, "resume", killed, *words, check=False)
        assert done.returncode == -signal.SIGKILL, done.stderr

    kill_at("block0-iteration16", "total_timesteps=1024")
    assert contents(killed).items() > before.items()
    assert eqxrl.load_runs(killed)[0, 0].steps[-1] == 512
    so_far = eqxrl.load_runs(killed / "extension")[0, 0]
    assert (so_far.status, so_far.steps[0], so_far.steps[-1] > 512) == ("unfinished", 64, True)
    status, _, err = command(f"resume {killed} total_timesteps=2048")
    assert (status, "unfinished extension to total_timesteps=1024" in err) == (2, True)
    kill_at(".extended/policies")  # when some of its files have moved up, and others have not
    assert_same_runs(eqxrl.load_runs(killed), eqxrl.load_runs(calm))
    assert command(f"resume {killed}")[0] == 0  # which moves the others
    assert_identical(states(killed), states(calm))


def test_what_cannot_be_extended_is_refused_and_nothing_is_written(folder):
    def refused(agent, words):
        before = contents(folder)
        with pytest.raises(eqxrl.InputError, match=words):
            run(agent, folder, resume=True)
        assert contents(folder) == before

    refused(dataclasses.replace(DQN, total_timesteps=3300), "at least total_timesteps=3600")
    refused(dataclasses.replace(longer(DQN), lr=1), "begun with lr=0.01")
    (folder / "extension").mkdir()
    (notes := folder / "extension/notes.txt").touch()
    refused(longer(DQN), "notes.txt is in the way")
    notes.unlink()
    state = folder / "states/config0-seed2.safetensors"
    state.write_bytes(state.read_bytes()[:-1] + b"x")
    refused(longer(DQN), "config0-seed2.safetensors is damaged")
    shutil.copy(folder / "states/config0-seed0.safetensors", state)
    refused(longer(DQN), "config0-seed2.safetensors is the state of another run")
    shutil.rmtree(folder / "states")
    refused(longer(DQN), "without keep_state=true")


def test_a_foreign_snapshot_is_not_overwritten(kept, tmp_path):
    shutil.copytree(kept / "snapshots", tmp_path / "snapshots")
    with pytest.raises(eqxrl.InputError, match=r"already holds a run \(snapshots/"):
        run(DQN, tmp_path)


@pytest.mark.slow
def test_a_search_is_extended_with_its_winner(tmp_path):
    search = {"seeds": 1, "sweep": {"lr": "uniform(0.01,0.02)"}, "trials": 2, "winner_seeds": 2}
    first = run(PPO, tmp_path, keep_state=True, **search)
    extended = run(longer(PPO), tmp_path, resume=True, **search)
    assert extended.winner.configs == first.winner.configs
    assert [len(each[0, 0].steps) for each in (extended, extended.winner)] == [12, 12]
    assert list(extended.winner[0, 1].snapshots) == [512, 1024, 2048]


def test_snapshots_and_the_best_policy_outlive_an_interruption(kept, tmp_path):
    options = {"snapshots": 8, "eval_env": Plateau()}
    in_memory = run(DQN, None, **options)
    with pytest.raises(KeyboardInterrupt):
        run(DQN, tmp_path, callback=stop_at(1600), **options)
    run(DQN, tmp_path, resume=True, **options)
    for one, other, plain in zip(in_memory, *map(eqxrl.load_runs, (tmp_path, kept)), strict=True):
        assert list(one.snapshots) == list(range(400, 3201, 400))
        assert_identical(dict(one.snapshots), dict(other.snapshots))
        assert_identical([one.snapshots[3200]] * 2, [one.policy, plain.policy])
        best = one.snapshots[one.steps[np.nanargmax(one.metrics["eval_return"])]]
        assert_identical((one.best_policy, other.best_policy), (best, best))
        assert differ(best, one.policy)


def test_evaluate_and_render_take_snapshots(command, tmp_path):
    assert command(f"{WORDS} snapshots=2 eval_points=2 out={tmp_path}")[0] == 0
    for snapshot, name in [("256", "step256"), ("best", "best")]:
        file = tmp_path / f"snapshots/config0-seed0-{name}.safetensors"
        by_name = command(f"evaluate {tmp_path} snapshot={snapshot} episodes=4")[1]
        assert (
            by_name.split()[-4:]
            == command(f"evaluate {file} env=CartPole-v1 episodes=4")[1].split()[-4:]
        )
    assert command(f"render {tmp_path} snapshot=best max_steps=2")[0] == 0
    status, _, err = command(f"evaluate {tmp_path} snapshot=7")
    assert (status, "It has 256, 512, best." in err) == (2, True)
    file.write_bytes(b"something else")
    status, _, err = command(f"evaluate {tmp_path} snapshot=best")
    assert (status, f"{file} is damaged" in err) == (2, True)


def test_a_folder_is_read_while_it_trains(kept, command, tmp_path):
    seen = []
    run(
        DQN,
        tmp_path / "a",
        checkpoint_seconds=0,
        callback=lambda _: seen.extend(eqxrl.load_runs(tmp_path / "a")),
    )
    final = eqxrl.load_runs(kept)
    assert any(each.status == "unfinished" and 0 < len(each.steps) < 8 for each in seen)
    for each in seen:
        whole, points = final[0, each.seed], len(each.steps)
        assert (each.settings, each.steps.tolist()) == (whole.settings, [*whole.steps[:points]])
        for name in whole.metrics if points else ():
            np.testing.assert_array_equal(each.metrics[name], whole.metrics[name][:points])

    with pytest.raises(KeyboardInterrupt):
        run(DQN, tmp_path / "b", callback=stop_at(1600))
    status, out, _ = command(f"compare {kept} {tmp_path / 'b'} out={tmp_path / 'c.png'}")
    assert (status, "3 (3 unfinished)" in out, "1,600 so far" in out) == (0, True, True)
    latest = max(tmp_path.glob("b/checkpoint/block*"))
    latest.write_bytes(latest.read_bytes()[:-1] + b"x")
    with pytest.raises(eqxrl.InputError, match=f"{latest.name} is damaged"):
        eqxrl.load_runs(tmp_path / "b")


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_unfinished_folder_of_the_first_release_is_read(name):
    folder = ROOT / "tests/fixtures/format-1/unfinished" / name
    first, *_ = eqxrl.load_runs(folder)
    settings = json.loads((folder / "checkpoint/plan.json").read_text())["settings"]
    assert first.status == "unfinished"
    assert first.steps[-1] == 8 * settings["num_envs"] * settings.get("num_steps", 50)
    assert first.metrics["episodes"].sum() > 0


@pytest.mark.slow
def test_a_folder_starts_a_run_seed_by_seed_with_its_critics(tmp_path, caplog):
    agent = SMALL_AGENTS["sac"](ContinuousMatch(), total_timesteps=800)
    source = eqxrl.run(agent, seeds=3, out=tmp_path / "a", keep_state=True, eval_episodes=2)
    idle = dataclasses.replace(agent, num_envs=4, training_interval=500, lr=1e-30)  # moves nothing

    def start(out, **options):
        options = {"seeds": 3, "seed": 7, "block_width": 2, "eval_episodes": 0} | options
        return eqxrl.run(idle, start_from=tmp_path / "a", out=tmp_path / out, **options)

    fewer = start("c", seeds=2)
    assert "each starts from the best" in caplog.text
    assert_identical(fewer[0, 0].policy, fewer[0, 1].policy)
    with pytest.raises(KeyboardInterrupt):
        start("b", keep_state=True, callback=stop_at(1))
    before = states(tmp_path / "a")
    policies = [each.policy for each in source]
    shutil.rmtree(tmp_path / "a")  # the new folder has what it needs
    assert_identical([each.policy for each in start("b", resume=True)], policies)
    for old, new in zip(before, states(tmp_path / "b"), strict=True):
        critics = [name for name in old if "/critics/network" in name]
        assert critics
        assert_identical([old[name] for name in critics], [new[name] for name in critics])
    shutil.copy(tmp_path / "c/start.safetensors", tmp_path / "b")
    with pytest.raises(eqxrl.InputError, match=r"start.safetensors is the start of another run"):
        start("b", resume=True)


def test_the_command_starts_from_a_folder_or_names_what_does_not_fit(command, tmp_path):
    assert command(f"{WORDS} out={tmp_path}/a")[0] == 0
    assert command(f"{WORDS} lr=1e-30 seed=1 start_from={tmp_path}/a out={tmp_path}/b")[0] == 0
    assert_identical(*(eqxrl.load_runs(tmp_path / name)[0, 0].policy for name in "ab"))
    status, _, err = command(f"{WORDS} normalize_obs=true start_from={tmp_path}/a out={tmp_path}/c")
    assert (status, "normalize_obs=false" in err, (tmp_path / "c").exists()) == (2, True, False)
