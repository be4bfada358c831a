"""Tuned settings: a YAML file per agent, with an entry per env or family of envs."""

import fnmatch
import functools
import importlib.resources
from typing import Any

import yaml

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.errors import InputError, match_name
from eqxrl.settings import plain, settings_of, show, without_idle

EVAL_GREEDY = "eval_greedy"
"""The one setting of a run, and not of its agent, that a recipe may hold."""


def load_recipe(agent: type[AbstractAgent], env: str) -> dict[str, Any]:
    """The tuned settings of an agent on an env, as in `PPO(env, **load_recipe(PPO, env))`.

    A recipe's `eval_greedy` is left out, because `run` takes that, and not the agent.

    Args:
        agent: The agent's class.
        env: The env's name, in any letter case. One that has no recipe is an error.
    """
    if not (isinstance(agent, type) and issubclass(agent, AbstractAgent) and isinstance(env, str)):
        raise InputError(
            f"load_recipe({show(agent)}, {show(env)}): takes an agent's class and an env's name, "
            "as in load_recipe(eqxrl.PPO, 'CartPole-v1')."
        )
    return without_idle(agent, whole_recipe(agent, env))


def whole_recipe(agent: type[AbstractAgent], env: str) -> dict[str, Any]:
    """With the settings that count only once a switch is turned, such as ε without `noisy`."""
    recipes = recipes_of(agent)
    name = recipe_name_for(agent, env) or match_name(f"recipe of {agent.__name__}", env, recipes)
    return recipes[name]


def recipe_name_for(agent: type[AbstractAgent], env: str) -> str | None:
    """The env's own entry, or else the first pattern, such as `atari/*`, that covers it."""
    names = list(recipes_of(agent))
    own = [name for name in names if name.lower() == env.lower()]
    covering = [name for name in names if fnmatch.fnmatchcase(env.lower(), name.lower())]
    return next(iter(own + covering), None)


def recipes_of(agent: type[AbstractAgent]) -> dict[str, dict[str, Any]]:
    """By env. A subclass, or an edited copy of the same name, keeps the recipes that still fit."""
    settings = settings_of(agent)
    return {
        env: {x: plain(settings[x](value)) for x, value in recipe.items() if x != EVAL_GREEDY}
        for env, recipe in read_recipes(agent).items()
        if recipe.keys() <= {*settings, EVAL_GREEDY}
    }


def samples_actions(agent: type[AbstractAgent], name: str) -> bool:
    """Whether the recipe of that name evaluates with sampled actions."""
    return not read_recipes(agent)[name].get(EVAL_GREEDY, True)


def read_recipes(agent: type[AbstractAgent]) -> dict[str, dict[str, Any]]:
    """Every entry in the files of the agent, or of its nearest base class that has one."""
    return _read(agent, ".") | _read(agent, "published")


def is_untried(agent: type[AbstractAgent], name: str) -> bool:
    """Whether the recipe of that name has others' settings, which eqxrl has not run in full."""
    return name in _read(agent, "published")


@functools.cache
def _read(agent: type[AbstractAgent], subfolder: str) -> dict[str, dict[str, Any]]:
    folder = importlib.resources.files(__name__) / subfolder
    lineage = (cls for cls in agent.__mro__ if issubclass(cls, AbstractAgent))
    files = (folder / f"{agent_name(cls)}.yaml" for cls in lineage)
    return next((yaml.safe_load(file.read_bytes()) for file in files if file.is_file()), {})
