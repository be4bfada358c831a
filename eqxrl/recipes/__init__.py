"""Tuned settings: a YAML file per agent, with an entry per env."""

import importlib.resources
from typing import Any

import yaml

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.errors import InputError, match_name
from eqxrl.settings import settings_of, show


def load_recipe(agent: type[AbstractAgent], env: str) -> dict[str, Any]:
    """The tuned settings of an agent on an env, as in `PPO(env, **load_recipe(PPO, env))`.

    Args:
        agent: The agent's class.
        env: The env's name, in any letter case. One that has no recipe is an error.
    """
    if not (isinstance(agent, type) and issubclass(agent, AbstractAgent) and isinstance(env, str)):
        raise InputError(
            f"load_recipe({show(agent)}, {show(env)}): takes an agent's class and an env's name, "
            "as in load_recipe(eqxrl.PPO, 'CartPole-v1')."
        )
    recipes = recipes_of(agent)
    return recipes[match_name(f"recipe of {agent.__name__}", env, recipes)]


def recipes_of(agent: type[AbstractAgent]) -> dict[str, dict[str, Any]]:
    """By env. An edited copy of an agent that keeps its name keeps the recipes that still fit."""
    settings = settings_of(agent)
    return {
        env: {name: settings[name](value) for name, value in recipe.items()}
        for env, recipe in read_recipes(agent).items()
        if recipe.keys() <= settings.keys()
    }


def read_recipes(agent: type[AbstractAgent]) -> dict[str, dict[str, Any]]:
    file = importlib.resources.files(__name__) / f"{agent_name(agent)}.yaml"
    return yaml.safe_load(file.read_bytes()) if file.is_file() else {}
