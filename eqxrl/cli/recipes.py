"""Put each env's recipe under the settings that were given, and say so."""

import sys

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.experiments import hosts
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.recipes import is_untried, load_recipe, recipe_name_for
from eqxrl.results import describe_config
from eqxrl.settings import settings_of

AUTO = "auto"


def choose_recipes(
    agent_class: type[AbstractAgent], choice: str, envs: list[str], given: set[str]
) -> dict[str, Config]:
    """For each env, what its recipe adds to the `given` settings. All have the same keys."""
    if choice.lower() != AUTO:
        try:
            recipe = _without(load_recipe(agent_class, choice), given)
        except InputError as error:
            raise InputError(f"{error} It may also be auto or none.") from None
        _announce(agent_class, choice, recipe)
        return dict.fromkeys(envs, recipe)
    chosen = _own_recipes(agent_class, envs, given)
    for env in dict.fromkeys(envs):
        if env in chosen:
            _announce(agent_class, env, chosen[env])
        else:
            _say(f"No recipe for {env}, so the defaults apply.")
    settings = settings_of(agent_class)
    defaults = {key: settings[key].default for recipe in chosen.values() for key in recipe}
    return {env: defaults | chosen.get(env, {}) for env in envs}


def recipe_name(agent_class: type[AbstractAgent], choice: str, env: str) -> str | None:
    """That of the recipe which `choose_recipes` gives this env, if it gives one."""
    return recipe_name_for(agent_class, env if choice.lower() == AUTO else choice)


def mention_displaced(agent_class: type[AbstractAgent], envs: list[str], given: set[str]) -> None:
    """A settings file takes a recipe's place, so it may train other than the same words typed."""
    for env, recipe in _own_recipes(agent_class, envs, given).items():
        if recipe:
            _say(f"config takes the place of the recipe for {env}. For both, add recipe=auto.")


def mention_unfit(error: InputError) -> None:
    _say(f"The recipe does not fit your settings, so the defaults apply instead. With it: {error}")


def _own_recipes(
    agent_class: type[AbstractAgent], envs: list[str], given: set[str]
) -> dict[str, Config]:
    covered = [env for env in envs if recipe_name_for(agent_class, env)]
    return {env: _without(load_recipe(agent_class, env), given) for env in covered}


def _without(recipe: Config, given: set[str]) -> Config:
    return {key: value for key, value in recipe.items() if key not in given}


def _announce(agent_class: type[AbstractAgent], env: str, recipe: Config) -> None:
    name = recipe_name_for(agent_class, env) or env
    _say(f"Recipe for {name} (recipe=none drops it): {describe_config(recipe) or 'all overridden'}")
    if is_untried(agent_class, name):
        _say("These are published settings, which eqxrl has not run in full.")


def _say(line: str) -> None:
    if hosts.is_lead():
        print(line, file=sys.stderr)
