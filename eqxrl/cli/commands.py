"""What each command does."""

import datetime
import itertools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.cache import use_compilation_cache
from eqxrl.cli.configure import canonical, configure, env_params_of
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.registry import env_names, make_env
from eqxrl.envs.spaces import describe_space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.report.numbers import score
from eqxrl.report.tables import print_results, print_table, summarise
from eqxrl.settings import plain, setting, settings_of, show
from eqxrl.storage.policies import load_policy
from eqxrl.storage.run_folder import load_runs
from eqxrl.training.evaluate import evaluate
from eqxrl.training.options import EvaluationOptions
from eqxrl.training.run import run

Agents = list[type[AbstractAgent]]


def train_command(agent_class: type[AbstractAgent], words: list[str]) -> None:
    agent, run_options, command = configure(agent_class, parse_words(words))
    use_compilation_cache(command.compilation_cache)
    out = Path(command.out).expanduser() if command.out else _new_folder(agent)
    runs = run(agent, out=out, progress=True, **run_options)
    print_results({f"{agent_class.__name__} on {agent.env.name}": list(runs)})
    print(f"Saved in {out}")


def _new_folder(agent: AbstractAgent) -> Path:
    name = f"{agent_name(type(agent))}-{agent.env.name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    name = re.sub(r"[^\w.-]", "_", name)
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    return next(path for path in (Path("runs", name) for name in names) if not path.exists())


class EvaluateCommandOptions(EvaluationOptions):
    env: str | None = setting(None, "The env to play; null is the one it was trained on.")
    greedy: bool = setting(True, "Take the best action; false explores as in training.")


def evaluate_command(_: Agents, words: list[str]) -> None:
    """Score the policies in a run folder, or one policy file.

    env_params.NAME=VALUE changes the env.
    """
    if not words:
        raise InputError("evaluate needs a run folder or a policy file. See --help.")
    path = Path(words[0]).expanduser()
    values = canonical(parse_words(words[1:]), list(settings_of(EvaluateCommandOptions)))
    changes = env_params_of(values)
    options = EvaluateCommandOptions(**{key: values[key] for key in values if "." not in key})
    if path.is_file():
        policies = [(path.name, load_policy(path), {})]
    else:
        finished = [each for each in load_runs(path) if each.status == "finished"]
        policies = [(f"seed {each.seed}", each.policy, each.settings) for each in finished]
    if not policies:
        raise InputError(f"{path}: every seed diverged, so there is no policy to score.")

    rows, means = [], []
    for label, policy, settings in policies:
        env, key = _env_to_play(options.env, settings, changes), jax.random.key(options.seed)
        limits = {"greedy": options.greedy, "max_steps": options.max_steps}
        returns = np.asarray(evaluate(policy, env, key, options.episodes, **limits))
        means.append(float(returns.mean()))
        figures = (returns.mean(), returns.std(), returns.min(), returns.max())
        rows.append([label, env.name, str(len(returns)), *(score(float(x)) for x in figures)])
    note = f"IQM over {len(means)} policies: {summarise(means)}" if len(means) > 1 else ""
    print_table(["policy", "env", "episodes", "mean return", "std", "min", "max"], rows, note)


def _env_to_play(name: str | None, trained: dict[str, Any], changes: dict[str, Any]) -> AbstractEnv:
    if name is None and not trained:
        raise InputError("A policy file names no env. Add one, as in env=CartPole-v1.")
    env = make_env(name or trained["env"])
    if env.name == trained.get("env"):
        env = env.with_params(**trained["env_params"])
    return env.with_params(**changes)


def list_command(agents: Agents, words: list[str]) -> None:
    """List the agents and envs, or the spaces and parameters of one env."""
    if len(words) > 1:
        raise InputError(f"list takes at most one env name, not {' '.join(words)!r}.")
    if not words:
        print("Agents:", *(f"  {agent_name(agent)}" for agent in agents), sep="\n")
        print("Envs:", *(f"  {name}" for name in env_names()), sep="\n")
        return
    env = make_env(words[0].removeprefix("env="))
    print(env.name)
    for path, space in spaces_by_path(env.observation_space).items():
        print(f"  observation{f' {path}' if path else ''}: {describe_space(space, bounds=False)}")
    print(f"  action: {describe_space(env.action_space)}")
    for name, value in plain(env.params).items():
        print(f"  env_params.{name}={show(value)}")
