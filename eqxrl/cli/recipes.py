"""Put each env's recipe under the settings that were given."""

import sys

from eqxrl.agent import AbstractAgent
from eqxrl.recipes import load_recipe, recipes_of
from eqxrl.results import describe_config
from eqxrl.settings import settings_of
from eqxrl.sweeps.grid import Config
from eqxrl.training import hosts

AUTO = "auto"


def choose_recipes(
    agent_class: type[AbstractAgent], choice: str, envs: list[str], given: set[str]
) -> dict[str, Config]:
    """For each env, what its recipe adds to the `given` settings. All have the same keys."""
    known, chosen = {name.lower(): name for name in recipes_of(agent_class)}, {}
    for env in dict.fromkeys(envs):
        name = known.get(env.lower()) if choice.lower() == AUTO else choice
        recipe = load_recipe(agent_class, name) if name else {}
        chosen[env] = {key: value for key, value in recipe.items() if key not in given}
        if name and hosts.is_lead():
            used = describe_config(chosen[env]) or "all overridden"
            print(f"Recipe for {name} (recipe=none drops it): {used}", file=sys.stderr)
    settings = settings_of(agent_class)
    defaults = {key: settings[key].default for recipe in chosen.values() for key in recipe}
    return {env: defaults | recipe for env, recipe in chosen.items()}
