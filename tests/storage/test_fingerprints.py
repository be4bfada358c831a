"""What a run folder writes down of its code and its env, and what a resume holds against that."""

import dataclasses
import functools
import json
import types

import gymnasium
import jax
import jax.numpy as jnp
import optax
import pytest

import eqxrl
from eqxrl.report.methods import by_task
from eqxrl.storage.fingerprints import fingerprint
from tests.helpers import assert_same_runs, python
from tests.toy_envs import Match

SMALL = {"total_timesteps": 64, "num_envs": 2, "num_steps": 16, "hidden_sizes": ()}
WORDS = "recipe=none num_envs=2 num_steps=16 hidden_sizes=[] eval_episodes=1 keep_state=true"


def remote(password="swordfish", limit=5, **more):
    return gymnasium.make("CartPole-v1", max_episode_steps=limit).unwrapped


def run(env, out, **options):
    return eqxrl.run(eqxrl.PPO(env, **SMALL), out=out, eval_episodes=0, **options)


@pytest.fixture
def register(monkeypatch):
    def add(**keywords):
        spec = gymnasium.envs.registration.EnvSpec("Remote-v0", remote, kwargs=keywords)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return "gymnasium/Remote-v0"

    return add


def test_only_the_keywords_that_were_given_are_written_or_logged(register, tmp_path):
    envs = [remote, functools.partial(remote, password="swordfish2"), register(token="swordfish3")]
    for at, env in enumerate(envs):
        chunks, env = [], eqxrl.make_env(env, limit=7)
        options = {"out": tmp_path / str(at), "eval_episodes": 1, "callback": chunks.append}
        [each] = eqxrl.run(eqxrl.PPO(env, **SMALL), eval_env=env, **options)
        assert each.settings["env_params"]["limit"] == 7
        assert "swordfish" not in repr([chunk.settings for chunk in chunks])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"swordfish" in path.read_bytes()]


def test_a_sweep_tells_its_envs_apart(tmp_path):
    swept = run(remote, None, sweep={"env_params.limit": [5, 6]})
    assert [each.settings["env_params"]["limit"] for each in swept] == [5, 6]
    partials = [functools.partial(remote, password=text) for text in ("a", "b")]
    one, other = run(remote, None, sweep={"env": partials})
    assert one.settings != other.settings


def test_compare_tells_tasks_apart_by_keywords_that_are_not_recorded(tmp_path):
    def go(name, limit):
        def env(limit=limit, password="swordfish"):
            return remote(password, limit)

        agent = eqxrl.PPO(env, **SMALL)
        return eqxrl.run(agent, out=tmp_path / name, eval_env=agent.env, eval_episodes=1)

    def tasks(*found):
        return list(by_task([(str(at), runs) for at, runs in enumerate(found)]))

    one, other = go("a", 5), go("b", 6)
    assert len(tasks(one, eqxrl.load_runs(tmp_path / "a"))) == 1
    assert len(tasks(one, other)) == 2
    assert "limit=5" not in str(tasks(one, other))
    with pytest.raises(eqxrl.InputError, match="different eval_env"):
        eqxrl.compare([tmp_path / "a", tmp_path / "b"])

    summary = json.loads((tmp_path / "a/summary.json").read_text())
    [entry] = summary["runs"]  # as format 2 wrote it
    del entry["env_param_hashes"]
    entry["settings"]["env_params"] |= {"limit": 5, "password": "swordfish"}
    (tmp_path / "a/summary.json").write_text(json.dumps(summary))
    assert tasks(eqxrl.load_runs(tmp_path / "a"), one) == ["env"]
    assert len(tasks(eqxrl.load_runs(tmp_path / "a"), one, other)) == 2


def test_a_resume_compares_the_other_keywords(register, tmp_path):
    first = run(register(password="one"), tmp_path)
    assert_same_runs(run(register(password="one"), tmp_path, resume=True), first)
    others = {
        r"env_params\.password": lambda: register(password="two"),
        r"env_params\.limit": lambda: eqxrl.make_env(register(password="one"), limit=6),
        "env_params": lambda: eqxrl.make_env(register(password="one"), colour="red"),
    }
    for name, env in others.items():
        with pytest.raises(eqxrl.InputError, match=rf"another value of {name}\. "):
            run(env(), tmp_path, resume=True)


def test_a_folder_that_recorded_every_keyword_is_resumed(register, tmp_path):
    run(register(), tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    summary["settings"]["env_params"] |= {"password": "swordfish", "limit": 5}
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"format": 2, "fields": {}}))
    assert run(register(), tmp_path, resume=True)[0, 0].status == "finished"
    with pytest.raises(eqxrl.InputError, match=r"begun with env_params\.limit=5"):
        run(register(limit=6), tmp_path, resume=True)


def in_a_script(source, **names):
    return eval(source, names)


class Decay:
    def __init__(self, end):
        self.end = end

    def at(self, done):
        return self.end * done


def schedules(end):
    """Each way in which a function may come by a value."""

    def inner(done):
        return end * done

    class Settings:
        END = end

    return {
        "closure": inner,
        "class": in_a_script("lambda done: Settings.END * done", Settings=Settings),
        "default": lambda done, end=end: end * done,
        "constant": in_a_script(f"lambda done: {end} * done"),
        "global": in_a_script("lambda done: END * done", END=end),
        "array": in_a_script("lambda done: END * done", END=jnp.float32(end)),
        "entry": in_a_script("lambda done: config['END'] * done", config={"END": end}),
        "attribute": in_a_script("lambda x: args.end * x", args=types.SimpleNamespace(end=end)),
        "helper": lambda done: inner(done) + 1,
        "jitted": jax.jit(inner),
        "method": Decay(end).at,
        "library": optax.linear_schedule(1, end, 1),
    }


def digests(schedule):
    return fingerprint([eqxrl.PPO(Match(), lr_schedule=schedule)], None)


def differ(one, other):
    return any(one[name] != other[name] for name in one.keys() & other.keys())


@pytest.mark.parametrize("way", schedules(0))
def test_a_function_is_known_by_its_code_and_its_values(way):
    assert digests(schedules(1)[way]) == digests(schedules(1)[way])
    assert differ(digests(schedules(1)[way]), digests(schedules(2)[way]))


def all_digests():
    among = in_a_script("lambda done: done * ('a' in {'a', 'b', 'c', 'd'})")
    return [digests(each) for each in (*schedules(1).values(), among)]


@pytest.mark.slow
def test_a_function_is_the_same_in_another_process():
    script = "import json, tests.storage.test_fingerprints as t; print(json.dumps(t.all_digests()))"
    assert json.loads(python("-c", script).stdout) == all_digests()


def test_a_script_s_other_settings_may_change():
    def schedule(resume):
        return in_a_script("lambda done: config['END']", config={"END": 1, "RESUME": resume})

    assert digests(schedule(False)) == digests(schedule(True))


class Scaled(Decay):
    def __init__(self, end):
        vars(self).update(end=end, scale=1)


@pytest.mark.parametrize(
    ("source", "holding"),
    [
        ("f(given) * given['scale']", lambda end: {"end": end, "scale": 1}),
        ("f(**given) if given['scale'] else 0", lambda end: {"end": end, "scale": 1}),
        ("given['scale'] * sum(given[x] for x in NAMES)", lambda end: {"end": end, "scale": 1}),
        ("f(given) * given.scale", lambda end: types.SimpleNamespace(end=end, scale=1)),
        ("f(given) * given.scale", lambda end: type("Settings", (), {"end": end, "scale": 1})),
        ("given.scale * given.at(done)", Scaled),
    ],
)
def test_settings_that_are_handed_on_count_whole(source, holding):
    def of(end):
        names = {"given": holding(end), "f": lambda *_, **__: 1.0, "NAMES": ["end"]}
        return digests(in_a_script(f"lambda done: {source}", **names))

    assert of(1) == of(1)
    assert differ(of(1), of(2))


def test_a_global_does_not_count_for_an_attribute_of_its_name():
    def of(now):
        args = types.SimpleNamespace(start=1, now=now)
        return digests(in_a_script("lambda done: args.start * done", args=args, start=now))

    assert of(1) == of(2)


def test_an_env_s_class_is_known_by_what_it_closes_over():
    def paying(bonus):
        class Paying(Match):
            def step(self, state, action, key):
                return super().step(state, action, key)._replace(reward=bonus)

        return fingerprint([eqxrl.PPO(Paying())], None)

    assert paying(1.0) == paying(1.0)
    assert differ(paying(1.0), paying(2.0))


def test_a_run_is_not_resumed_with_another_closure(tmp_path):
    def go(momentum):
        agent = eqxrl.PPO(Match(), optimizer=lambda lr: optax.sgd(lr, momentum), **SMALL)
        return eqxrl.run(agent, out=tmp_path, resume=True, eval_episodes=0)

    assert_same_runs(go(0.9), go(0.9))
    with pytest.raises(eqxrl.InputError, match=r"another value of optimizer\.momentum"):
        go(0.5)


def test_the_settings_of_an_extended_run_repeat_it(command, tmp_path):
    first, again, unbroken = (tmp_path / name for name in "abc")
    assert command(f"ppo {WORDS} total_timesteps=64 out={first}")[0] == 0
    for steps in (128, 192):
        assert command(f"resume {first} total_timesteps={steps}")[0] == 0
    for _ in ("trained", "found finished"):
        assert command(f"ppo config={first}/config.yaml out={again} resume=true")[0] == 0
        assert_same_runs(eqxrl.load_runs(again), eqxrl.load_runs(first))
    assert (again / "config.yaml").read_text() == (first / "config.yaml").read_text()

    assert command(f"ppo config={first}/config.yaml total_timesteps=192 out={unbroken}")[0] == 0
    assert (unbroken / "metrics.csv").read_text() != (first / "metrics.csv").read_text()


@pytest.mark.slow
def test_an_extended_sweep_over_lengths_is_repeated(command, tmp_path):
    agent = dataclasses.replace(eqxrl.PPO("CartPole-v1", **SMALL), lr=0.01)
    options = {"out": tmp_path / "a", "resume": True, "keep_state": True, "eval_episodes": 0}
    for lengths in ([64, 128], [128, 192]):
        runs = eqxrl.run(agent, sweep={"total_timesteps": lengths}, **options)
    assert command(f"ppo config={tmp_path}/a/config.yaml out={tmp_path}/b")[0] == 0
    assert_same_runs(eqxrl.load_runs(tmp_path / "b"), runs)
