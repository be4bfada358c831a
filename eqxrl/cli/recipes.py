"""Put each env's recipe under the settings that were given, and say so."""

import sys

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.experiments import hosts
from eqxrl.experiments.schedules import usual_schedules
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.recipes import is_untried, recipe_name_for, whole_recipe
from eqxrl.results import describe_config
from eqxrl.settings import settings_of
from eqxrl.settings.idle import always_idle, without_idle

AUTO = "auto"


def choose_recipes(
    agent_class: type[AbstractAgent], choice: str, envs: list[str], given: list[Config]
) -> dict[str, Config]:
    """For each env, what its recipe adds to the `given` configs. All have the same keys."""
    if choice.lower() != AUTO:
        try:
            recipe = _added(agent_class, choice, given)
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


def fit_schedules(
    agent_class: type[AbstractAgent],
    recipes: list[Config],
    names: list[str | None],
    given: list[Config],
) -> list[Config]:
    """Each config's recipe, with the warm-up and the ε schedule that suit its length."""
    if not agent_class.shortened_with_run:
        return recipes
    idle = always_idle(agent_class, [x | y for x, y in zip(recipes, given, strict=True)])
    fitted = []
    for name, config in zip(names, given, strict=True):
        schedules = usual_schedules(agent_class, config, name)
        fitted.append({key: value for key, value in schedules.items() if key not in idle})
    if not fitted[0].items() <= usual_schedules(agent_class, {}, names[0]).items():
        _say(f"Shortened with total_timesteps: {describe_config(fitted[0])}")
    return [recipe | schedules for recipe, schedules in zip(recipes, fitted, strict=True)]


def recipe_name(agent_class: type[AbstractAgent], choice: str, env: str) -> str | None:
    """That of the recipe which `choose_recipes` gives this env, if it gives one."""
    return recipe_name_for(agent_class, env if choice.lower() == AUTO else choice)


def mention_displaced(
    agent_class: type[AbstractAgent], envs: list[str], given: list[Config]
) -> None:
    """A settings file takes a recipe's place, so it may train other than the same words typed."""
    for env, recipe in _own_recipes(agent_class, envs, given).items():
        if recipe:
            _say(f"config takes the place of the recipe for {env}. For both, add recipe=auto.")


def mention_unfit(error: InputError) -> None:
    _say(f"The recipe does not fit your settings, so the defaults apply instead. With it: {error}")


def _own_recipes(
    agent_class: type[AbstractAgent], envs: list[str], given: list[Config]
) -> dict[str, Config]:
    covered = [env for env in dict.fromkeys(envs) if recipe_name_for(agent_class, env)]
    return {env: _added(agent_class, env, given) for env in covered}


def _added(agent_class: type[AbstractAgent], env: str, given: list[Config]) -> Config:
    """A recipe sets nothing that is given or idle, nor a switch that would idle what is given."""
    taken = set.intersection(*map(set, given))
    for name, each in settings_of(agent_class).items():
        if each.description.unless and any(name in config for config in given):
            taken.add(each.description.unless)
    recipe = {key: x for key, x in whole_recipe(agent_class, env).items() if key not in taken}
    return without_idle(agent_class, recipe, *given)


def _announce(agent_class: type[AbstractAgent], env: str, recipe: Config) -> None:
    name = recipe_name_for(agent_class, env) or env
    _say(f"Recipe for {name} (recipe=none drops it): {describe_config(recipe) or 'all overridden'}")
    if is_untried(agent_class, name):
        _say("These are published settings, which eqxrl has not run in full.")


def _say(line: str) -> None:
    if hosts.is_lead():
        print(line, file=sys.stderr)
