"""The `list` command."""

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.registry import ALL_SUITES, make_env
from eqxrl.envs.spaces import describe_space, spaces_by_path
from eqxrl.envs.suites.gymnax import gymnax_names
from eqxrl.envs.teams import describe_return, num_agents_of, num_rewards_summed
from eqxrl.errors import InputError, is_installed
from eqxrl.recipes import (
    EVAL_GREEDY,
    has_general_recipe,
    load_recipe,
    recipe_name_for,
    samples_actions,
)
from eqxrl.results import describe_config
from eqxrl.settings import plain, show


def list_command(agents: list[type[AbstractAgent]], words: list[str]) -> None:
    """List the agents, envs and suites, a suite's envs, or an env's spaces and parameters."""
    if len(words) > 1:
        raise InputError(f"list takes at most one env name, not {' '.join(words)!r}.")
    if not words:
        print("Agents:", *(f"  {agent_name(agent)}" for agent in agents), sep="\n")
        print("Envs:", *(f"  {name}" for name in gymnax_names()), sep="\n")
        print("Suites:")
        for name, suite in ALL_SUITES.items():
            how = f"installed; `list {name}` names its envs"
            missing = f'not installed; in a clone of eqxrl, run: pip install ".[{name}]"'
            print(f"  {name:<12}{how if is_installed(suite.package) else missing}")
        return
    if suite := ALL_SUITES.get(words[0].lower().removesuffix("/")):
        print(*suite.names(), sep="\n")
        return
    env = make_env(words[0].removeprefix("env="))
    print(env.name)
    if size := num_agents_of(env):
        returns = describe_return([num_rewards_summed(env)])
        print(f"  agents: {size}, each with these spaces. {returns}")
    for path, space in spaces_by_path(env.observation_space).items():
        print(f"  observation{f' {path}' if path else ''}: {describe_space(space, bounds=False)}")
    print(f"  action: {describe_space(env.action_space)}")
    for name, value in plain(env.params).items():
        print(f"  env_params.{name}={show(value)}")
    for agent in agents:
        if name := recipe_name_for(agent, env.name):
            recipe = load_recipe(agent, env.name)
            recipe |= {EVAL_GREEDY: False} if samples_actions(agent, name) else {}
            print(f"  recipe of {agent_name(agent)}: {describe_config(recipe)}")
        elif has_general_recipe(agent) and _can_train(agent, env):
            recipe = load_recipe(agent, env)
            print(f"  general recipe of {agent_name(agent)}: {describe_config(recipe)}")


def _can_train(agent: type[AbstractAgent], env: AbstractEnv) -> bool:
    has_one_agent = num_agents_of(env) is None
    return isinstance(env.action_space, agent.acts_in) and (has_one_agent or agent.trains_teams)
