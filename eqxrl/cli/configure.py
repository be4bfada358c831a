"""From the gathered settings to the one request that `run` would make of them.

The settings that are axes become the configs of a sweep. Each config's recipe goes under what was
given, and standard error says so.
"""

import contextlib
import dataclasses
import io
import sys
from pathlib import Path
from typing import TypeVar

from eqxrl.agent import AbstractAgent
from eqxrl.annealing import annealed, with_ends_gathered
from eqxrl.cli.devices import HostOptions
from eqxrl.cli.gather import EVAL_ENV_PARAMS, SWEEP, Values
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS, split_env_params
from eqxrl.envs.registry import full_name, make_env
from eqxrl.envs.spaces import Discrete
from eqxrl.errors import InputError
from eqxrl.experiments import distributed
from eqxrl.experiments.axes import axis_of, listed_seeds
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import (
    OutputOptions,
    Request,
    ResumeOptions,
    RunOptions,
    SearchOptions,
)
from eqxrl.experiments.sweep import (
    Config,
    cross,
    expand,
    make_variants,
    spell,
    spot_checks,
    usual_schedules,
)
from eqxrl.recipes import (
    EVAL_GREEDY,
    GENERAL,
    has_general_recipe,
    is_untried,
    recipe_name_for,
    samples_actions,
    whole_recipe,
)
from eqxrl.results import describe_config
from eqxrl.settings import (
    ANNEAL,
    AbstractOptions,
    always_idle,
    plain,
    setting,
    settings_of,
    show,
    without_idle,
)
from eqxrl.storage.files import FORMAT
from eqxrl.storage.migrations import upgrade_settings
from eqxrl.storage.records import has_record, read_record
from eqxrl.training.warm_start import name_of

Options = TypeVar("Options", bound=AbstractOptions)

_AUTO = "auto"


class EnvOptions(AbstractOptions):
    env: str | None = setting(
        None,
        "Env to train on, from `eqxrl list`; null is CartPole-v1, or Pendulum-v1 for SAC, TD3, "
        "TQC and CrossQ.",
    )
    eval_env: str | None = setting(None, "Env to evaluate on; null is the training env.")


class CommandOptions(AbstractOptions):
    config: str | None = setting(
        None, "YAML or JSON file of settings; the command line overrides it."
    )
    recipe: str | None = setting(
        _AUTO,
        "Tuned settings to use: auto (this env's, or else general), general, none, or an env's "
        "name. With config=FILE the default is none.",
    )
    out: str | None = setting(None, "Folder for the results; null is a new one under runs/.")
    compilation_cache: bool = setting(
        True, "Keep compiled programs on disk, so that later runs start sooner."
    )


# What every agent's command takes, beside the agent's own settings.
OPTIONS = (
    *(EnvOptions, RunOptions, SearchOptions, ResumeOptions),
    *(OutputOptions, CommandOptions, HostOptions),
)


def configure(agent_class: type[AbstractAgent], values: Values) -> Request:
    try:
        return _request(agent_class, values)
    except InputError as error:
        if "recipe" in values:
            raise
        # A command that works with the defaults must not stop working when its env gains a recipe.
        try:
            request = _request(agent_class, values | {"recipe": None})
        except InputError:
            raise error from None
        _say(f"The recipe does not fit your settings, so the defaults apply. The conflict: {error}")
        return request


def known_settings(agent_class: type[AbstractAgent]) -> list[str]:
    """The names that an agent's command takes."""
    names = [name for owner in (agent_class, *OPTIONS) for name in settings_of(owner)]
    if taken := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"{agent_class.__name__} has a field {taken[0]}, which is a setting of every run. "
            "Rename it."
        )
    return names


def parse_given(owner: type, values: Values) -> Values:
    """The values that are settings of `owner`, converted and checked."""
    return {name: read(values[name]) for name, read in settings_of(owner).items() if name in values}


def read_options(owner: type[Options], values: Values) -> Options:
    return owner(**parse_given(owner, values))


def usual_env(agent_class: type[AbstractAgent]) -> str:
    """What an agent's command trains on if no env is named."""
    by_actions = "CartPole-v1" if Discrete in agent_class.acts_in else "Pendulum-v1"
    return agent_class.usual_env or by_actions


def _request(agent_class: type[AbstractAgent], values: Values) -> Request:
    values = _with_seed_list(values)
    options, trials = read_options(RunOptions, values), read_options(SearchOptions, values).trials
    fixed, axes = _split_axes(agent_class, values)
    seeds = len(options.seed_list)
    configs = expand(axes, agent_class, trials, options.seed, seeds, _env_name(agent_class, fixed))
    if listed := values.get(SWEEP):
        if trials:
            raise InputError("trials: a list of configs under sweep leaves nothing to sample.")
        configs = cross([[spell(x, agent_class) for x in listed], configs], seeds)
    fixed = upgrade_settings(fixed, configs)
    if sample := spot_checks(configs, agent_class):
        with contextlib.redirect_stderr(io.StringIO()):  # the recipes are announced once, below
            Plan(_request_for(agent_class, values, fixed, sample), stands_for=len(configs))
    return _request_for(agent_class, values, fixed, configs)


def _request_for(
    agent_class: type[AbstractAgent], values: Values, fixed: Config, configs: list[Config]
) -> Request:
    options, command = read_options(RunOptions, values), read_options(CommandOptions, values)
    if options.start_from:
        options = dataclasses.replace(options, start_from=name_of(options.start_from))
    if read_options(SearchOptions, values).trials:
        options = options.for_search()

    given = [fixed | config for config in configs]
    if begun := _recipes_begun_with(agent_class, values, given):
        recipe_names, recipes = begun
    else:
        recipe_names, recipes = _choose_recipes(agent_class, values, given)
        recipes = _with_fitted_schedules(agent_class, recipe_names, recipes, given)
    if all(recipe == recipes[0] for recipe in recipes):
        fixed = recipes[0] | fixed
    else:
        configs = [
            _filled_in(config, without_idle(agent_class, recipe, fixed | config))
            for config, recipe in zip(configs, recipes, strict=True)
        ]

    # A swept setting starts at its first value, since its default may not suit the others.
    first = {name: configs[0][name] for name in set.intersection(*map(set, configs))}
    base = without_idle(agent_class, fixed, first) | first
    params, settings = split_env_params(with_ends_gathered(base))
    env = make_env(_env_name(agent_class, base), **params)
    agent = agent_class(env, **parse_given(agent_class, settings))
    idle_in_base = {name: value for name, value in fixed.items() if name not in base}
    if any("env" in config for config in configs):  # a new env would drop the parameters
        params = {name: value for name, value in fixed.items() if name.startswith(ENV_PARAMS)}
        configs = [_filled_in(config, params) for config in configs]

    request = Request(
        agent=agent,
        variants=make_variants(agent, configs, idle_in_base),
        options=options,
        eval_env=_eval_env(values, agent, configs),
        output=read_options(OutputOptions, values),
        out=Path(command.out).expanduser() if command.out else None,
        resume=read_options(ResumeOptions, values).resume,
        progress=True,
        start_from=options.start_from,
    )
    request = request.with_recipes(recipe_names)
    return request if EVAL_GREEDY in values else _with_recipe_evaluation(request)


def _with_recipe_evaluation(request: Request) -> Request:
    """If any config's recipe has `eval_greedy=false`, all sample. A resume keeps its own value."""
    names = dict.fromkeys(variant.recipe for variant in request.variants)
    sampling = [name for name in names if name and samples_actions(type(request.agent), name)]
    if not sampling:
        return request
    folder = request.out if request.resume else None
    if folder and has_record(folder) and read_record(folder)["settings"].get(EVAL_GREEDY, True):
        return request
    if request.options.eval_episodes:
        _say(
            f"Evaluation samples actions, as the recipe for {sampling[0]} has {EVAL_GREEDY}=false."
        )
    options = dataclasses.replace(request.options, eval_greedy=False)
    return dataclasses.replace(request, options=options)


def _filled_in(config: Config, others: Config) -> Config:
    """The config's own entries, and after them those of `others` that it lacks."""
    return config | {name: value for name, value in others.items() if name not in config}


def _with_seed_list(values: Values) -> Values:
    """`seed=1,42,123`, as Hydra's users write it, is `seeds=[1,42,123]`."""
    if seeds := listed_seeds(values.get("seeds")):  # such as `range(3)`
        values = values | {"seeds": seeds}
    seed = values.get("seed")
    if not (seeds := listed_seeds(seed)):
        return values
    if "seeds" in values:
        raise InputError(f"seed={show(seed)} lists the seeds, so seeds would have no effect.")
    return values | {"seed": 0, "seeds": seeds}


def _split_axes(agent_class: type[AbstractAgent], values: Values) -> tuple[Config, Config]:
    """The settings of the agent and its env that have one value, and those that are swept."""
    settings = {"env": settings_of(EnvOptions)["env"], **settings_of(agent_class)}
    fixed, axes = {}, {}
    for name, value in values.items():
        if name.startswith(f"{SWEEP}."):
            axes[name.removeprefix(f"{SWEEP}.")] = (
                value if isinstance(value, list | str) else [value]
            )
        elif name in settings or name.startswith((ENV_PARAMS, ANNEAL)):
            axis = axis_of(name, value, settings.get(name.removeprefix(ANNEAL)))
            (fixed if axis is None else axes)[name] = value if axis is None else axis
    return fixed, axes


def _env_name(agent_class: type[AbstractAgent], values: Config) -> str:
    return full_name(settings_of(EnvOptions)["env"](values.get("env")) or usual_env(agent_class))


def _eval_env(values: Values, agent: AbstractAgent, configs: list[Config]) -> AbstractEnv | None:
    params, _ = split_env_params(values, EVAL_ENV_PARAMS)
    if name := settings_of(EnvOptions)["eval_env"](values.get("eval_env")):
        return make_env(name, **params)
    of_env = ("env", ANNEAL + ENV_PARAMS)
    if params and any(key.startswith(of_env) for config in configs for key in config):
        raise InputError("eval_env_params: the env is swept, so name the eval_env too.")
    return make_env(annealed(agent).env, **params) if params else None


def _recipes_begun_with(
    agent_class: type[AbstractAgent], values: Values, given: list[Config]
) -> tuple[list[str | None], list[Config]] | None:
    """A folder of an earlier version keeps its recipe, which may since have been tuned anew."""
    command = read_options(CommandOptions, values)
    if not (command.out and read_options(ResumeOptions, values).resume):
        return None
    folder = Path(command.out).expanduser()
    if "recipe" in values or command.config or not has_record(folder):
        return None
    record = read_record(folder)
    if record["begun_in"] == FORMAT or isinstance(record["recipe"], list):
        return None
    recipe = {}
    for name, each in settings_of(agent_class).items():
        is_left_out = name in record["settings"] and not any(name in config for config in given)
        if is_left_out and record["settings"][name] != plain(each.default):
            recipe[name] = record["settings"][name]
    return [record["recipe"]] * len(given), [without_idle(agent_class, recipe, *given)] * len(given)


def _choose_recipes(
    agent_class: type[AbstractAgent], values: Values, given: list[Config]
) -> tuple[list[str | None], list[Config]]:
    """For each config, its recipe's name and what the recipe adds. All get the same keys."""
    command = read_options(CommandOptions, values)
    if not command.recipe:
        return [None] * len(given), [{}] * len(given)
    is_auto = command.recipe.lower() == _AUTO
    if not is_auto:
        try:
            whole_recipe(agent_class, command.recipe)
        except InputError as error:
            raise InputError(f"{error} recipe may also be auto or none.") from None
    envs = [_env_name(agent_class, config) for config in given]
    names = {}
    for env in dict.fromkeys(envs):
        names[env] = _recipe_name(agent_class, env if is_auto else command.recipe)

    if command.config and "recipe" not in values:
        for env, name in names.items():
            if name and name != GENERAL and _added_by(agent_class, name, None, given):
                _say(f"config takes the place of the recipe for {env}. For both, add recipe=auto.")
        return [None] * len(given), [{}] * len(given)

    added, lines = {}, []
    for env, name in names.items():
        if name is None:
            lines.append(f"No recipe for {env}, so the defaults apply.")
            continue
        params, _ = split_env_params(given[envs.index(env)])
        built = make_env(env, **params) if name == GENERAL else None
        added[env] = _added_by(agent_class, name, built, given)
        title = f"General recipe for {env}" if name == GENERAL else f"Recipe for {name}"
        shown = describe_config(added[env]) or "all overridden"
        lines.append(f"{title} (recipe=none drops it): {shown}")
        if is_untried(agent_class, name):
            lines.append("These are published settings, which eqxrl has not run in full.")
    for line in dict.fromkeys(lines):
        _say(line)
    settings = settings_of(agent_class)
    defaults = {key: settings[key].default for recipe in added.values() for key in recipe}
    return [names[env] for env in envs], [defaults | added.get(env, {}) for env in envs]


def _recipe_name(agent_class: type[AbstractAgent], env: str) -> str | None:
    fallback = GENERAL if has_general_recipe(agent_class) else None
    return recipe_name_for(agent_class, env) or fallback


def _added_by(
    agent_class: type[AbstractAgent], recipe_name: str, env: AbstractEnv | None, given: list[Config]
) -> Config:
    """A recipe sets nothing that is given or idle, nor a switch that would idle what is given."""
    taken = set.intersection(*map(set, given))
    named = {key for config in given for key in config}
    for name, each in settings_of(agent_class).items():
        if each.description.unless and named & {name, ANNEAL + name}:
            taken.add(each.description.unless)
    if f"{ANNEAL}lr" in named:  # which is a schedule of its own
        taken.add("lr_schedule")
    whole = whole_recipe(agent_class, recipe_name, env)
    recipe = {key: value for key, value in whole.items() if key not in taken}
    return without_idle(agent_class, recipe, *given)


def _with_fitted_schedules(
    agent_class: type[AbstractAgent],
    names: list[str | None],
    recipes: list[Config],
    given: list[Config],
) -> list[Config]:
    """Each config's recipe, with the warm-up and the ε schedule that suit its length."""
    if not agent_class.shortened_with_run:
        return recipes
    idle = always_idle(agent_class, [x | y for x, y in zip(recipes, given, strict=True)])
    fitted = []
    for name, recipe, config in zip(names, recipes, given, strict=True):
        schedules = usual_schedules(agent_class, config, name, recipe)
        fitted.append({key: value for key, value in schedules.items() if key not in idle})
    if not fitted[0].items() <= usual_schedules(agent_class, {}, names[0], recipes[0]).items():
        _say(f"Shortened with total_timesteps: {describe_config(fitted[0])}")
    return [recipe | schedules for recipe, schedules in zip(recipes, fitted, strict=True)]


def _say(line: str) -> None:
    if distributed.is_lead():
        print(line, file=sys.stderr)
