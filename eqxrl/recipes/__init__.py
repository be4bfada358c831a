"""Tuned settings: a YAML file per agent, with an entry per env or family of envs.

The folder `general` has the recipes for any other env, with an entry per kind of env.
"""

import fnmatch
import functools
import importlib.resources
from typing import Any

import numpy as np
import yaml

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.registry import EnvLike, full_name, make_env
from eqxrl.envs.spaces import Box, boxes_in, is_image, is_mask, spaces_by_path
from eqxrl.errors import InputError, match_name
from eqxrl.nn.torsos import images_in
from eqxrl.settings import plain, settings_of, show, without_idle

EVAL_GREEDY = "eval_greedy"
"""The one setting of a run, and not of its agent, that a recipe may hold."""
GENERAL = "general"

_LEAST_SIDE = 36  # that the Nature network takes


def load_recipe(
    agent: type[AbstractAgent], env: EnvLike, *, general: bool = False
) -> dict[str, Any]:
    """The tuned settings of an agent on an env, as a dict of keyword arguments.

    ```python
    settings = eqxrl.load_recipe(eqxrl.PPO, "CartPole-v1")
    agent = eqxrl.PPO("CartPole-v1", **settings | {"lr": 1e-3})
    ```

    A recipe's `eval_greedy` is left out, because it is an argument of `run` and not of the agent.

    For an env with no recipe of its own, PPO, PQN, DQN and SAC have a general one. It depends only
    on whether the actions are discrete, continuous or bounded, whether the observation has an
    image, and whether the env is in JAX. An image of 36×36 or more gets the Atari network. The
    units of observations, rewards and bounded actions do not matter, except that an observation
    made only of large `uint8` images is assumed to span 0 to 255.

    Args:
        agent: The agent's class.
        env: Anything that `make_env` takes, such as a name or your own env.
        general: Return the general recipe, even if the env has its own.
    """
    if not (isinstance(agent, type) and issubclass(agent, AbstractAgent)):
        raise InputError(
            f"load_recipe({show(agent)}, {show(env)}): takes an agent's class and an env, as in "
            "load_recipe(eqxrl.PPO, 'CartPole-v1')."
        )
    # A name is enough for an env's own recipe, though its suite may not be installed.
    env_name = full_name(env) if isinstance(env, str) else make_env(env)._recorded_name
    name = GENERAL if general else recipe_name_for(agent, env_name) or GENERAL
    if name != GENERAL:
        return without_idle(agent, whole_recipe(agent, name))
    if not has_general_recipe(agent):
        tuned = ", ".join(recipes_of(agent))
        raise InputError(
            f"{agent.__name__} has no general recipe; only PPO, PQN, DQN and SAC do. Use its "
            + (f"defaults, or its recipe for one of: {tuned}." if tuned else "defaults.")
        )
    return without_idle(agent, whole_recipe(agent, GENERAL, make_env(env)))


def whole_recipe(
    agent: type[AbstractAgent], name: str, env: AbstractEnv | None = None
) -> dict[str, Any]:
    """With the settings that count only once a switch is turned, such as ε without `noisy`.

    Without an `env`, the general recipe has only what holds for any.
    """
    recipes = recipes_of(agent)
    if name.lower() == GENERAL and has_general_recipe(agent):
        by_kind, recipe = _read(agent, GENERAL), {}
        for kind in _kinds_of(env):
            recipe |= by_kind.get(kind, {})
        return _converted(agent, recipe)
    known = [*recipes, GENERAL] if has_general_recipe(agent) else recipes
    return recipes[
        recipe_name_for(agent, name) or match_name(f"recipe of {agent.__name__}", name, known)
    ]


def has_general_recipe(agent: type[AbstractAgent]) -> bool:
    by_kind, settings = _read(agent, GENERAL), settings_of(agent)
    return bool(by_kind) and all(each.keys() <= settings.keys() for each in by_kind.values())


def _kinds_of(env: AbstractEnv | None) -> list[str]:
    """All that the general recipe knows of an env. The entries of later kinds win."""
    if env is None:
        return ["any env"]
    actions, space = boxes_in(env.action_space), env.observation_space
    arrays = [spaces_by_path(space)[path] for path in images_in(space, None) if not is_mask(path)]
    images = [x for x in arrays if is_image(x.shape, x.dtype) and _shorter_side(x.shape) >= 3]
    large = [x for x in images if _shorter_side(x.shape) >= _LEAST_SIDE]
    numbers = [
        x for path, x in spaces_by_path(space).items() if isinstance(x, Box) and not is_mask(path)
    ]
    only_bytes = len(large) == len(numbers) and all(x.dtype == np.uint8 for x in large)
    kinds = {
        "any env": True,
        "python env": isinstance(env, AbstractHostedEnv),
        "discrete actions": not actions,
        "continuous actions": bool(actions),
        "bounded actions": bool(actions) and all(box.is_bounded for box in actions),
        "image": bool(images),
        "large image": bool(large),
        "large image of floats": any(x.dtype != np.uint8 for x in large),
        "only large images of bytes": bool(large) and only_bytes,
    }
    return [kind for kind, applies in kinds.items() if applies]


def _shorter_side(image: tuple[int, ...]) -> int:
    """With its channels first or last, whichever makes it larger."""
    return max(min(image[-2:]), min(image[-3:][:2]))


def recipe_name_for(agent: type[AbstractAgent], env: str) -> str | None:
    """The env's own entry, or else the first pattern, such as `atari/*`, that covers it."""
    names = list(recipes_of(agent))
    own = [name for name in names if name.lower() == env.lower()]
    covering = [name for name in names if fnmatch.fnmatchcase(env.lower(), name.lower())]
    return next(iter(own + covering), None)


def recipes_of(agent: type[AbstractAgent]) -> dict[str, dict[str, Any]]:
    """By env. A subclass, or an edited copy of the same name, keeps the recipes that still fit."""
    return {
        env: _converted(agent, recipe)
        for env, recipe in read_recipes(agent).items()
        if recipe.keys() <= {*settings_of(agent), EVAL_GREEDY}
    }


def _converted(agent: type[AbstractAgent], recipe: dict[str, Any]) -> dict[str, Any]:
    settings = settings_of(agent)
    return {x: plain(settings[x](value)) for x, value in recipe.items() if x != EVAL_GREEDY}


def samples_actions(agent: type[AbstractAgent], name: str) -> bool:
    """Whether the recipe of that name evaluates with sampled actions."""
    return not read_recipes(agent).get(name, {}).get(EVAL_GREEDY, True)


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
