"""The `list` command."""

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.envs.registry import env_names, make_env
from eqxrl.envs.spaces import describe_space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.settings import plain, show


def list_command(agents: list[type[AbstractAgent]], words: list[str]) -> None:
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
