"""The command `export`."""

from typing import Literal

from eqxrl.cli.playing import Agents, parse_request
from eqxrl.errors import InputError
from eqxrl.exporting.export import export_policy
from eqxrl.settings import AbstractOptions, setting


class ExportOptions(AbstractOptions):
    out: str | None = setting(
        None, "The ONNX file; null is policy.onnx in the folder, or beside the file."
    )
    env: str | None = setting(
        None, "Whose class of observations your own network takes; null is the env it trained on."
    )
    snapshot: Literal["best"] | int | None = setting(
        None, "Of a folder: best, or the step of a snapshot; null is the final policy.", at_least=1
    )


def export_command(agents: Agents, words: list[str]) -> None:
    """Write a policy file, or the best policy in a run folder, as ONNX.

    The input is `obs`, or a dict's entries by name, and the output is the greedy `action`. The
    first axis is a batch of any size. A policy with a memory also takes `memory`, which is zeros
    at an episode's start, and gives `next_memory`. The file is written only once ONNX Runtime has
    given the policy's actions. This needs the extra: pip install ".[export]"
    """
    request = parse_request("export", ExportOptions, words)
    if request.env_changes:
        raise InputError("An exported policy holds no env, so it has no parameters to change.")
    options, out = request.options, request.destination(".onnx")
    policy, trained = request.one_policy(agents, "Exporting")
    # A default network is exported without its env, whose suite need not even be installed.
    is_own = not type(policy.network).__module__.startswith("eqxrl.nn.")
    export_policy(out, policy, env=request.env(trained) if options.env or is_own else None)
    print(f"Saved in {out}")
