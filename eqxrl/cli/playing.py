"""The commands that take saved policies: `evaluate`, `render` and `export`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.gather import canonical, refuse_untyped
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS, displaced_by, split_env_params
from eqxrl.envs.randomize import with_randomness
from eqxrl.envs.registry import make_env
from eqxrl.envs.teams import describe_return, num_rewards_summed
from eqxrl.errors import InputError
from eqxrl.exporting.export import export_policy
from eqxrl.nn.base import is_default
from eqxrl.policy import Policy
from eqxrl.ranking import best_run
from eqxrl.report.formatting import counted, score
from eqxrl.report.tables import describe_failures, print_table, summarise
from eqxrl.report.video import RenderOptions, render
from eqxrl.results import (
    BEST,
    EVAL_INFO,
    EVAL_RETURN,
    Run,
    Runs,
    config_labels,
    end_values,
    final_env_params,
    share_a_source,
)
from eqxrl.settings import INT32_MAX, AbstractOptions, setting, settings_of
from eqxrl.storage.loading import load_runs
from eqxrl.storage.migrations import upgrade_settings
from eqxrl.storage.policies import load_policy
from eqxrl.training.evaluate import EvaluationOptions, checked_play

Agents = list[type[AbstractAgent]]

_MOST_INFO_COLUMNS = 4


class _SnapshotOptions(AbstractOptions):
    snapshot: Literal["best"] | int | None = setting(
        None,
        "Which of a run folder's policies to use: best (needs eval_points), or the step of a "
        "snapshot; null is the final policy.",
        at_least=1,
    )


class _PlayOptions(AbstractOptions):
    env: str | None = setting(
        None,
        "Env to run the policy on; null is its training env. A policy file needs this setting.",
    )
    greedy: bool | None = setting(
        None,
        "Take deterministic actions; false samples them. null follows the run folder's "
        "eval_greedy, and is true for a policy file.",
    )
    seed: int = setting(0, "Random seed for the episodes.", at_least=0, at_most=INT32_MAX)


class EvaluateOptions(_SnapshotOptions, _PlayOptions, EvaluationOptions):
    pass


class RenderCommandOptions(_SnapshotOptions, _PlayOptions, RenderOptions):
    out: str | None = setting(
        None,
        "The .gif or .mp4 to write; null is policy.gif in the run folder, or a .gif next to the "
        "policy file.",
    )


class ExportOptions(_SnapshotOptions):
    out: str | None = setting(
        None,
        "The ONNX file to write; null is policy.onnx in the run folder, or a .onnx next to the "
        "policy file.",
    )
    env: str | None = setting(
        None,
        "Env that supplies the observation type, which only a custom network needs; null is the "
        "training env.",
    )


def evaluate_command(agents: Agents, words: list[str]) -> None:
    """Evaluate the policies in a run folder, or one policy file.

    env_params.NAME=VALUE and randomize.NAME=DISTRIBUTION change the env.
    """
    source = _Source("evaluate", EvaluateOptions, words)
    options, rows, infos, notes, summed = source.options, [], [], [], []

    def play(label: str, policy: Policy, trained: dict[str, Any], seed: int) -> float:
        # Seeds that shared their episodes would share their luck, which no interval could show.
        env, key = source.env(trained), jax.random.fold_in(jax.random.key(options.seed), seed)
        played = checked_play(policy, env, key, options, greedy=source.greedy, with_info=True)
        returns = np.asarray(played.returns)
        summed.append(num_rewards_summed(env))
        infos.append({EVAL_INFO + name: float(mean) for name, mean in played.info.items()})
        figures = (returns.mean(), returns.std(), returns.min(), returns.max())
        rows.append([label, env.name, str(len(returns)), *(score(float(x)) for x in figures)])
        return float(returns.mean())

    if source.path.is_file():
        play(source.path.name, source.policy_of_file(), {}, seed=0)
    else:
        runs = source.runs(agents)
        for config, label in enumerate(config_labels(runs.configs)):
            by_run = {
                x: play(source.label_of(x, label), source.policy_of(x), x.settings, x.seed)
                for x in source.playable(runs[config, :])
            }
            # A final policy and a checkpoint's are no samples of one thing.
            finals = [by_run[x] for x in by_run if not source.is_checkpoint(x)]
            means = finals or list(by_run.values())
            summary = summarise(means, runs[config, :])
            note = f"{label} IQM over {counted(len(means), 'seed')}: {summary}".strip()
            if share_a_source(runs[config, :]):
                note += ", with no interval since they began from one source"
            if failures := describe_failures(runs[config, :]):
                note += f" ({failures})"
            notes += [note] * (len(runs.seeds) > 1 or bool(failures))
    header = ["policy", "env", "episodes", "mean return", "std", "min", "max"]
    notes += [] if source.greedy else ["Actions were sampled. greedy=true takes the best ones."]
    notes.append(describe_return(summed))
    _print_with_info(header, rows, infos, "\n".join(filter(None, notes)))


def _print_with_info(
    header: list[str], rows: list[list[str]], infos: list[dict[str, float]], note: str
) -> None:
    """A few entries of `info` are further columns. Many, as on Craftax, get their own table."""
    names = sorted({name for info in infos for name in info})
    cells = [[score(info.get(name)) for name in names] for info in infos]
    if len(names) <= _MOST_INFO_COLUMNS:
        print_table(header + names, [x + y for x, y in zip(rows, cells, strict=True)], note)
        return
    print_table(header, rows, note)
    print()
    print_table(["mean", *(row[0] for row in rows)], list(zip(names, *cells, strict=True)))


def render_command(agents: Agents, words: list[str]) -> None:
    """Record one episode of a policy file, or of the best policy in a run folder.

    env_params.NAME=VALUE and randomize.NAME=DISTRIBUTION change the env. If no run in the folder
    has finished, this uses the checkpoint with the highest latest training return.
    """
    source = _Source("render", RenderCommandOptions, words)
    options, out = source.options, source.destination(".gif")
    policy, trained = source.one_policy(agents, "Playing")
    env, key = source.env(trained), jax.random.key(options.seed)
    total = render(
        out, policy, env, key, greedy=source.greedy, max_steps=options.max_steps, fps=options.fps
    )
    how = "" if source.greedy else ", with sampled actions"
    print(f"Return {score(total)}{how}. Saved in {out}")


def export_command(agents: Agents, words: list[str]) -> None:
    """Write a policy file, or the best policy in a run folder, as ONNX.

    The model's input is `obs`, or one input for each entry of a dict observation. Its output is the
    deterministic `action`. The first axis is a batch of any size. A recurrent policy also takes
    `memory`, which is zeros at an episode's start, and returns `next_memory`.

    The file is written only after ONNX Runtime has reproduced the policy's actions. If no run in
    the folder has finished, this uses the checkpoint with the highest latest training return.

    This needs the extra: pip install ".[export]"
    """
    source = _Source("export", ExportOptions, words)
    if source.env_changes:
        raise InputError("An exported policy holds no env, so it has no parameters to change.")
    options, out = source.options, source.destination(".onnx")
    policy, trained = source.one_policy(agents, "Exporting")
    # A default network is exported without its env, whose suite need not even be installed.
    needs_env = options.env or not is_default(policy.network)
    export_policy(out, policy, env=source.env(trained) if needs_env else None)
    print(f"Saved in {out}")


class _Source:
    """A policy file or a run folder, and what a command was told about playing it."""

    def __init__(self, command: str, options_class: type, words: list[str]) -> None:
        if not words:
            raise InputError(f"{command} needs a run folder or a policy file. See --help.")
        values = canonical(parse_words(words[1:]), list(settings_of(options_class)))
        self.env_changes, values = split_env_params(values)
        self.path, self.options = Path(words[0]).expanduser(), options_class(**values)
        self._eval_greedy = True

    @property
    def greedy(self) -> bool:
        """As it was typed, or else as the runs that have been read were evaluated."""
        return self._eval_greedy if self.options.greedy is None else self.options.greedy

    def env(self, trained: dict[str, Any]) -> AbstractEnv:
        """The env to play, given the settings that the policy was trained with."""
        if self.options.env is None and not trained:
            raise InputError("A policy file names no env. Add one, as in env=CartPole-v1.")
        if self.options.env is None:
            refuse_untyped({"env": trained["env"]})
        env = make_env(self.options.env or trained["env"])
        params = final_env_params(trained) if env.name == trained.get("env") else {}
        # What is replaced is left out, since it may be the label of an object.
        gone = {*self.env_changes, *displaced_by(self.env_changes)}
        kept = {name: value for name, value in params.items() if name.lower() not in gone}
        refuse_untyped({ENV_PARAMS + name: value for name, value in kept.items()})
        # Not `make_env`, since an earlier version took parameters that the env never reads.
        return make_env(with_randomness(env, kept) if kept else env, **self.env_changes)

    def runs(self, agents: Agents) -> Runs:
        """The folder's runs, or after a search its winner's."""

        def like(settings: dict[str, Any]) -> AbstractAgent | None:
            """An agent of the user's own has the code of its network."""
            values = {x: settings[x] for x in settings if x not in ("env", "env_params")}
            if end_values(settings):  # they need not fit the env that is played
                del values["anneal"]
            for agent in (each for each in agents if not is_built_in(each)):
                if agent_name(agent) == runs.agent and "'<" not in repr(values):
                    return agent(self.env(settings), **upgrade_settings(values))
            return None

        runs = load_runs(self.path, like=like)
        chosen, self._eval_greedy = runs.winner or runs, runs.eval_greedy
        if self.options.snapshot:
            self._check_snapshot(chosen)
        elif not self.playable(chosen):
            fate = " or ".join(sorted({run.status for run in chosen}))
            fate = fate.replace(
                "unfinished", "is unfinished, with no finite policy in a checkpoint"
            )
            raise InputError(f"{self.path}: every seed {fate}, so there is no policy to play.")
        if runs.winner:
            print("Playing the search's winner, as trained on fresh seeds.")
        return chosen

    def playable(self, runs: Iterable[Run]) -> list[Run]:
        """A run that diverged, or has not finished, may have had a finite policy on its way."""
        if self.options.snapshot:
            return [run for run in runs if str(self.options.snapshot) in run._on_the_way]
        return [
            run
            for run in runs
            if run.status == "finished" or (self.is_checkpoint(run) and _is_finite(run.policy))
        ]

    def is_checkpoint(self, run: Run) -> bool:
        """Whether the policy to play is that of its last checkpoint."""
        return run.status == "unfinished" and bool(run._get_policy) and not self.options.snapshot

    def label_of(self, run: Run, config: str) -> str:
        stage = ", last checkpoint" if self.is_checkpoint(run) else ""
        return f"{config} seed {run.seed}{stage}".strip()

    def policy_of(self, run: Run) -> Policy:
        if self.options.snapshot == BEST:
            return run.best_policy
        return run.snapshots[self.options.snapshot] if self.options.snapshot else run.policy

    def policy_of_file(self) -> Policy:
        if self.options.snapshot:
            raise InputError(f"snapshot={self.options.snapshot}: needs a run folder, not a file.")
        policy = load_policy(self.path)
        if not _is_finite(policy):
            raise InputError(f"{self.path}: its seed diverged, so its weights are not finite.")
        return policy

    def one_policy(self, agents: Agents, verb: str) -> tuple[Policy, dict[str, Any]]:
        """The file's policy or the folder's best, and the settings that it was trained with."""
        if self.path.is_file():
            return self.policy_of_file(), {}
        best = self._best(self.runs(agents))
        print(f"{verb} {self.label_of(best, f'config {best.config},')}.")
        return self.policy_of(best), best.settings

    def destination(self, suffix: str) -> Path:
        if self.options.out:
            return Path(self.options.out).expanduser()
        return (self.path if self.path.is_file() else self.path / "policy").with_suffix(suffix)

    def _best(self, runs: Runs) -> Run:
        playable = self.playable(runs)
        if self.options.snapshot == BEST:
            return max(playable, key=lambda run: np.nanmax(run.metrics[EVAL_RETURN]))
        if any(run.status == "finished" for run in playable) and best_run(runs) in playable:
            return best_run(runs)
        return playable[0] if self.options.snapshot else max(playable, key=_latest_return)

    def _check_snapshot(self, runs: Runs) -> None:
        if not self.playable(runs):
            steps = sorted({step for run in runs for step in run.snapshots})
            has_best = any(BEST in run._on_the_way for run in runs)
            known = ", ".join([*map(str, steps), *[BEST] * has_best])
            advice = f"It has {known}." if known else "Train with snapshots=K or eval_points=K."
            raise InputError(f"snapshot={self.options.snapshot}: {self.path} has none. {advice}")


def _is_finite(policy: Policy) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy._network))


def _latest_return(run: Run) -> float:
    """The training return in the latest tenth of its points in which an episode ended."""
    tenths = run.pooled(10)[1] if len(run.steps) else []
    return next((float(x) for x in reversed(tenths) if not np.isnan(x)), -np.inf)
