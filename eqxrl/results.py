"""What training gives: a `TrainResult` from `train`, and `Runs` from `run` or from a folder.

While runs train, callbacks and loggers get a `Chunk` of each at a time.
"""

import collections
import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Shaped

from eqxrl.envs.guard import too_many_invalid
from eqxrl.envs.params import ENV_PARAMS, split_env_params
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import ANNEAL, plain, show, without_brackets

if TYPE_CHECKING:
    import pandas

    from eqxrl.training.train import Pieces

INFO = "info/"
FIRST_METRICS: tuple[str, ...] = ("episodes", "episode_return", "episode_length")
"""The metrics that every run has."""
INVALID = "invalid_steps"
COUNTS = ("episodes", INVALID)
"""The metrics that are whole numbers."""
EVAL_RETURN, EVAL_INFO = "eval_return", "eval_info/"
"""Metrics of the evaluations: the return, and after a prefix each scalar of the env's `info`."""
BEST = "best"
"""The label of the best policy, among the snapshots of a run."""
TUNED, COPIED = "pbt/", "pbt_copied"
"""Metrics of a population's member: each setting, after a prefix, and the config that it copied."""
SELECTION_RETURN = "pbt_selection_return"
"""At a member's last point, the evaluation's return by which the best member is chosen."""

Status = Literal["finished", "diverged", "failed", "unfinished"]


class TrainResult(eqx.Module):
    """What `train` returns. Under `jax.vmap` every array gains a leading axis.

    Attributes:
        metrics: A curve for each metric, with one point for each interval of training. `episodes`
            counts the episodes that ended in the interval. `episode_return` and `episode_length`
            are their means, or NaN if none ended. `invalid_steps` counts the steps in which the env
            returned NaN or infinity.
        policy: The final policy.
        state: The agent's whole training state. To continue training, pass it or this result to
            `train(agent, key, state=...)`.
    """

    metrics: dict[str, Shaped[Array, "*batch point"]]
    policy: Policy
    state: PyTree
    _piece: Int[Array, "*batch"] | None
    _pieces: "Pieces" = eqx.field(static=True)
    _steps_per_iteration: int = eqx.field(static=True)

    @property
    def steps(self) -> Int[np.ndarray, "*batch point"]:
        """The env steps at each point of the curves. A `piece` counts from its run's start."""
        piece = 0 if self._piece is None else self._piece
        return self._pieces.ends_of(piece) * self._steps_per_iteration

    def __repr__(self) -> str:
        steps = self._pieces.iterations * self._steps_per_iteration
        batch = getattr(self.metrics.get("episodes"), "shape", ())[:-1]
        sizes = f"steps={steps}, batch={batch}" if batch else f"steps={steps}"
        sizes += "" if self._piece is None else f", pieces={self._pieces.number}"
        return f"TrainResult({sizes}, metrics={list(self.metrics)})"


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The result of training one seed of one config.

    Attributes:
        config: The index of its config in `Runs.configs`.
        seed: Its seed. Training started from `jax.random.key(seed)`.
        settings: The env, its parameters and every setting of the agent, as plain data.
        status: `finished`; or `diverged` if the final weights are not finite, `failed` if there is
            an `error`, and `unfinished` if it has steps left to train.
        eval_return: The mean return of the final policy, if it was evaluated.
        steps: The env steps taken at each point of the curves.
        metrics: A curve for each metric, as in `TrainResult`. The curves have no values if an
            exception stopped the run. With `pbt_rounds`, `pbt/NAME` is this member's value of each
            tuned setting, and `pbt_copied` is the config that it copied, at the first point after
            copying. The last point of `pbt_selection_return` is the evaluation return by which the
            best member is chosen.
        error: Why the run failed, if it did.
        recipe: The name of the recipe that the command line took its settings from, if any.
        eval_mishaps: Counts of evaluation episodes that went wrong, or empty if none did. Of the
            final evaluation's `episodes`, `cut` were cut off, `invalid` ended on NaN or infinity,
            and `replaced` had their start replaced. `earlier` counts the cut and invalid episodes
            of earlier evaluations.
        best_eval_return: The mean return of `best_policy` on new episodes, not on those that
            selected it.
        eval_info: The mean of each scalar in the env's `info`, at the last steps of the final
            evaluation's episodes. A scalar with no finite mean is left out. An episode that is cut
            off at the step limit counts with that step's `info`. A Python env gives no `info`
            there, so such an evaluation has no `eval_info`.
        eval_greedy: Whether evaluations took deterministic actions, rather than sampled ones.
        eval_env: The name of the evaluation env, if it was not the training env.
        eval_env_params: The parameters of `eval_env`.
    """

    config: int
    seed: int
    settings: dict[str, Any] = dataclasses.field(repr=False)
    status: Status
    eval_return: float | None
    steps: Int[np.ndarray, " point"] = dataclasses.field(repr=False)
    metrics: dict[str, Shaped[np.ndarray, " point"]] = dataclasses.field(repr=False)
    _get_policy: Callable[[], Policy] | None = dataclasses.field(repr=False)
    error: str | None = dataclasses.field(default=None, repr=False)
    recipe: str | None = dataclasses.field(default=None, repr=False)
    eval_mishaps: dict[str, int] = dataclasses.field(default_factory=dict, repr=False)
    _get_state: Callable[[Callable[[str], bool]], dict[str, np.ndarray]] | None = dataclasses.field(
        default=None, repr=False
    )
    _on_the_way: dict[str, Callable[[], Policy]] = dataclasses.field(
        default_factory=dict, repr=False
    )
    best_eval_return: float | None = dataclasses.field(default=None, repr=False)
    eval_info: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    eval_greedy: bool = dataclasses.field(default=True, repr=False)
    eval_env: str | None = dataclasses.field(default=None, repr=False)
    eval_env_params: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    # The envs with those of their parameters that are not defaults, which only training can tell.
    _env_label: str | None = dataclasses.field(default=None, repr=False)
    _eval_env_label: str | None = dataclasses.field(default=None, repr=False)
    # In a team, how many agents' rewards a return adds up.
    _num_rewards_summed: int | None = dataclasses.field(default=None, repr=False)
    # A hash of each keyword of a Gymnasium env that was not given to eqxrl.
    _env_param_hashes: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    _eval_env_param_hashes: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    # After a warm start, equal for runs that go back to the same weights.
    _origin: int | None = dataclasses.field(default=None, repr=False)
    # The agent's name and the config, from its `Runs`, by which `compare` labels a part of those.
    _labels: tuple[str, dict[str, Any]] | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def policy(self) -> Policy:
        """The final policy, or for an unfinished run the policy in its last checkpoint.

        A policy in a run folder is read from disk when you first use this attribute.
        """
        if self._get_policy is None:
            unfinished = "has not finished, and no checkpoint holds one yet. Resume it."
            cause = unfinished if self.status == "unfinished" else f"failed: {self.error}"
            raise InputError(
                f"Config {self.config}, seed {self.seed} has no policy, because it {cause}"
            )
        return self._get_policy()

    @property
    def snapshots(self) -> Mapping[int, Policy]:
        """The policies that `snapshots=K` kept, by env step. Each is read when it is asked for."""
        return _Snapshots({int(x): get for x, get in self._on_the_way.items() if x != BEST})

    @functools.cached_property
    def best_policy(self) -> Policy:
        """With `eval_points`, the first policy that reached the highest `eval_return`.

        The highest of many scores is partly luck, so report `best_eval_return` instead.
        """
        if BEST not in self._on_the_way:
            raise InputError(
                f"Config {self.config}, seed {self.seed} has no best policy. One is kept with "
                "eval_points, once the run has finished, if any evaluation gave a score."
            )
        return self._on_the_way[BEST]()

    def pooled(
        self, parts: int, metric: str = "episode_return"
    ) -> tuple[Int[np.ndarray, " part"], Float[np.ndarray, " part"]]:
        """Smooth a curve into at most `parts` bins, and return each bin's last step and mean.

        Episode metrics are weighted by the number of episodes. Any other metric is a plain mean
        over the points that have a value.
        """
        values, weights = self.metrics[metric], self._weights(metric)
        edges = _edges(self.steps, parts)
        with np.errstate(invalid="ignore"):  # NaN is right with no weight, or with both infinities
            totals = _sums(np.where(weights > 0, values, 0) * weights, edges)
            means = totals / _sums(weights, edges)
        return self.steps[edges[1:] - 1], means

    def last_tenth(self, metric: str = "episode_return") -> float:
        """A metric's mean over the last tenth of training, which is at least one point.

        The result is not finite if a return in that tenth is not finite, or if most of its steps
        were invalid. If a finished run has no value in that tenth, as when no episode ended, the
        latest tenth that has one is used. An unfinished run gives NaN.
        """
        if self.status == "unfinished":
            return np.nan
        means, edges = self.pooled(10, metric)[1], _edges(self.steps, 10)
        measured = _sums(self._weights(metric), edges) > 0
        if INVALID in self.metrics:
            steps = np.diff(self.steps, prepend=0)
            if too_many_invalid(_sums(self.metrics[INVALID], edges)[-1], _sums(steps, edges)[-1]):
                return np.nan
        is_evaluation = metric == EVAL_RETURN or metric.startswith(EVAL_INFO)
        if is_evaluation and np.isnan(self.metrics[metric][-1]):
            return np.nan  # the last point is always scored, so this is no gap
        if self.status != "finished" or not measured.any():
            return float(means[-1])
        return float(means[measured][-1])

    def _weights(self, metric: str) -> Float[np.ndarray, " point"]:
        if metric.startswith(INFO):  # an invalid step's is left out
            whole = self.metrics["episodes"] - self.metrics.get(INVALID, 0)
            # A bad start is an invalid step but no episode, so that may be too few.
            return np.maximum(whole, ~np.isnan(self.metrics[metric])).astype(float)
        if metric in ("episode_return", "episode_length"):
            return self.metrics["episodes"].astype(float)
        return (~np.isnan(self.metrics[metric])).astype(float)


class Runs:
    """What `run` and `load_runs` return: a grid of `Run`s, indexed by config and seed position.

    ```python
    runs = eqxrl.run(eqxrl.PPO("CartPole-v1"), seeds=3, sweep={"lr": [1e-4, 1e-3]})
    policy = runs[1, 0].policy  # the second config, the first seed
    scores = [run.last_tenth() for run in runs[1, :]]  # every seed of that config
    ```

    A slice in either place gives a list of runs, which `compare` also takes. Iterating gives every
    run.

    Attributes:
        agent: The agent's name on the command line.
        configs: For each config, the settings that the sweep gave it. With `pbt_rounds`, these are
            the values that each member began with, as are those in `Run.settings`.
        seeds: The seeds, which every config shares.
        eval_greedy: Whether evaluations took deterministic actions, rather than sampled ones.
        eval_env: The name of the evaluation env, if it was not the training env.
        eval_env_params: The parameters of `eval_env`.
        winner: After a search, the best config, retrained on new seeds. Each env and each set of
            env parameters has its own best config, unless all were evaluated on one `eval_env`.
    """

    agent: str
    configs: list[dict[str, Any]]
    seeds: list[int]
    eval_greedy: bool
    eval_env: str | None
    eval_env_params: dict[str, Any]
    winner: "Runs | None" = None

    def __init__(self, agent: str, configs: list[dict[str, Any]], runs: list[Run]) -> None:
        self.agent, self.configs = agent, configs
        self._grid: list[list[Run]] = [[] for _ in configs]
        for run in runs:
            self._grid[run.config].append(
                dataclasses.replace(run, _labels=(agent, configs[run.config]))
            )
        self.seeds = [run.seed for run in self._grid[0]]
        self.eval_greedy = runs[0].eval_greedy
        self.eval_env, self.eval_env_params = runs[0].eval_env, runs[0].eval_env_params

    def __getitem__(self, index: tuple[int | slice, int | slice]) -> Any:
        if not isinstance(index, tuple):
            raise TypeError(
                "Index runs by [config, seed position], as in runs[0, 3] or runs[0, :]."
            )
        configs, seeds = index
        if not isinstance(configs, slice):
            return self._grid[configs][seeds]
        if isinstance(seeds, slice):
            return [run for row in self._grid[configs] for run in row[seeds]]
        return [row[seeds] for row in self._grid[configs]]

    def __iter__(self) -> Iterator[Run]:
        return (run for row in self._grid for run in row)

    def __len__(self) -> int:
        return sum(map(len, self._grid))

    def __repr__(self) -> str:
        return f"Runs(configs={reprlib.repr(self.configs)}, seeds={reprlib.repr(self.seeds)})"

    def lineage(self, run: Run) -> Int[np.ndarray, " point"]:
        """For each point of the curves, the config that was training the ancestor of `run`.

        In population-based training, members copy each other's weights, and this traces the final
        weights back. Without `pbt_rounds`, every entry is `run.config`.
        """
        position, config = self.seeds.index(run.seed), run.config
        lineage = np.full(len(run.steps), config)
        for point in reversed(range(len(lineage))) if COPIED in run.metrics else ():
            lineage[point], copied = config, self[config, position].metrics[COPIED][point]
            config = config if np.isnan(copied) else int(copied)
        return lineage

    def schedule(self, run: Run) -> dict[str, Float[np.ndarray, " point"]]:
        """For each setting that `pbt_rounds` tuned, its values along the lineage of `run`."""
        position, schedule = self.seeds.index(run.seed), {}
        members = [self[config, position] for config in self.lineage(run)]
        for name in sorted(name for name in run.metrics if name.startswith(TUNED)):
            values = [member.metrics[name][point] for point, member in enumerate(members)]
            schedule[name.removeprefix(TUNED)] = np.array(values, np.float32)
        return schedule

    def to_frame(self) -> "pandas.DataFrame":
        """The curves as a pandas DataFrame, with a row for each run and each point that it reached.

        The columns are `config`, `seed`, `status`, each swept setting, `step` and each metric. If
        names clash, a setting's column is `setting/NAME` and a metric's is `metric/NAME`. Lists
        become tuples, so that you can group by them. For a search's winner, call
        `runs.winner.to_frame()`.
        """
        import pandas

        runs = [trained_part(run) for run in self]
        swept = dict.fromkeys(name for config in self.configs for name in config)
        metrics = dict.fromkeys(name for run in runs for name in run.metrics)
        own = ("config", "seed", "status", "step")
        by_run = {name: [getattr(run, name) for run in runs] for name in own[:3]}
        for name in swept:
            values = [self.configs[x.config].get(name, setting_of(x, name)) for x in runs]
            values = list(map(without_brackets, values)) if name == "env" else values
            column = f"setting/{name}" if name in own or name in metrics else name
            by_run[column] = [_hashable(plain(value)) for value in values]

        rows = np.repeat(np.arange(len(runs)), [len(run.steps) for run in runs])
        columns: dict[str, Any] = {x: pandas.Series(by_run[x]).array.take(rows) for x in by_run}
        columns["step"] = np.concatenate([run.steps for run in runs])
        for name in metrics:
            curves = [x.metrics.get(name, np.full(len(x.steps), np.nan, np.float32)) for x in runs]
            columns[f"metric/{name}" if name in own else name] = np.concatenate(curves)
        return pandas.DataFrame(columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Chunk:
    """What a `callback` receives: the points that one run has logged since the last call.

    After a resume, a run's first chunk has all its points so far. A chunk is a copy, so changing it
    does not change the results.

    Attributes:
        config: The index of the run's config in `Runs.configs`.
        seed: The run's seed.
        label: The settings that tell this config from the others, such as `lr=0.001`.
        settings: As in `Run`.
        step: The env steps that the run has taken.
        last: Whether the run has ended.
        steps: The env steps at each new point. There may be no new point.
        metrics: Each metric's values at the new points.
        status: `running`, or in the last chunk the final `Run.status`.
    """

    config: int
    seed: int
    label: str
    settings: dict[str, Any] = dataclasses.field(repr=False)
    step: int
    last: bool
    steps: Int[np.ndarray, " point"] = dataclasses.field(repr=False)
    metrics: dict[str, Shaped[np.ndarray, " point"]] = dataclasses.field(repr=False)
    status: Status | Literal["running"] = "running"


@dataclasses.dataclass(frozen=True, eq=False)
class BlockChunk:
    """The chunks of all the runs in a block, as arrays. Iterating gives each run's `Chunk`.

    Attributes:
        name: The block's name.
        width: The size of its `vmap`, which the last block may not fill.
        runs: The config and seed of each row of `metrics`.
        labels: The label of every config in the sweep.
        settings: Their settings.
        statuses: How each run ended, in the last chunk.
        resumed_finished: Whether the block had finished before a resume, which reports it again.
    """

    name: str
    width: int
    runs: list[tuple[int, int]]
    labels: list[str]
    settings: list[dict[str, Any]]
    step: int
    last: bool
    steps: Int[np.ndarray, " point"]
    metrics: dict[str, Shaped[np.ndarray, "run point"]]
    statuses: list[Status] | None = None
    resumed_finished: bool = False

    def __iter__(self) -> Iterator[Chunk]:
        for row, (config, seed) in enumerate(self.runs):
            label, settings = self.labels[config], self.settings[config]
            metrics = {name: curves[row] for name, curves in self.metrics.items()}
            status = self.statuses[row] if self.statuses else "running"
            yield Chunk(
                config, seed, label, settings, self.step, self.last, self.steps, metrics, status
            )


def continued(
    earlier_steps: Int[np.ndarray, " earlier"],
    earlier: dict[str, Shaped[np.ndarray, "*run earlier"]],
    steps: Int[np.ndarray, " point"],
    metrics: dict[str, Shaped[np.ndarray, "*run point"]],
) -> tuple[Int[np.ndarray, " joined"], dict[str, Shaped[np.ndarray, "*run joined"]]]:
    """The points of a finished run, and then those of its extension that lie beyond them."""

    def curve(name: str, among: dict[str, np.ndarray]) -> np.ndarray:
        return among.get(name, np.full(among["episodes"].shape, np.nan, np.float32))

    later, joined = steps > earlier_steps[-1], {}
    for name in metrics | earlier:
        parts = [curve(name, earlier), curve(name, metrics)[..., later]]
        joined[name] = np.concatenate(parts, axis=-1) if later.any() else parts[0]
    return np.concatenate([earlier_steps, steps[later]]), joined


def trained_part(run: Run) -> Run:
    """An unfinished run without the points that it has yet to reach. Any other run as it is."""
    if run.status != "unfinished":
        return run
    points = 0
    for name, curve in run.metrics.items():
        logged = curve > 0 if name in COUNTS else ~np.isnan(curve)
        points = max(points, len(np.trim_zeros(logged, "b")))
    metrics = {name: curve[:points] for name, curve in run.metrics.items()}
    return dataclasses.replace(run, steps=run.steps[:points], metrics=metrics)


def share_a_source(runs: Iterable[Run]) -> bool:
    """Whether some seeds began from the same weights, whose luck their spread does not show."""
    origins = [run._origin for run in runs if run._origin is not None]
    return len(set(origins)) < len(origins)


def setting_of(run: Run, name: str) -> Any:
    """A setting by the name that a sweep gives it, or `None` where the run has no such."""
    if name.startswith(ENV_PARAMS):
        return plain(run.settings["env_params"].get(name.removeprefix(ENV_PARAMS)))
    if name.startswith(ANNEAL):
        return end_values(run.settings).get(name.removeprefix(ANNEAL))
    return plain(run.settings.get(name))


def end_values(settings: Mapping[str, Any]) -> dict[str, float]:
    """What a run's `anneal` holds, if anything."""
    return ends if isinstance(ends := settings.get("anneal"), dict) else {}


def final_env_params(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The env's parameters at the end of a run. Its policies are scored on those."""
    return settings["env_params"] | split_env_params(end_values(settings))[0]


def describe_config(config: dict[str, Any]) -> str:
    return without_brackets(" ".join(f"{name}={show(value)}" for name, value in config.items()))


def config_labels(configs: list[dict[str, Any]]) -> list[str]:
    """What tells each config from the others."""
    labels = [describe_config(config) for config in differences(configs)]
    counts = collections.Counter(labels)  # two functions may have one name
    return [f"{x} #{index}".strip() if counts[x] > 1 else x for index, x in enumerate(labels)]


def differences(configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out what all configs share, or what follows from the env, as a recipe does.

    A lone config keeps all its entries.
    """
    if len(configs) == 1:
        return configs
    firsts: dict[Any, dict[str, Any]] = {}
    varying = {"env"} if len({config.get("env") for config in configs}) > 1 else set()
    for config in configs:
        first = firsts.setdefault(config.get("env"), config)
        varying |= {x for x in config | first if config.get(x, ...) != first.get(x, ...)}
    return [{x: value for x, value in config.items() if x in varying} for config in configs]


class _Snapshots(Mapping[int, Policy]):
    def __init__(self, getters: dict[int, Callable[[], Policy]]) -> None:
        self._getters = getters

    def __getitem__(self, step: int) -> Policy:
        return self._getters[step]()

    def __contains__(self, step: object) -> bool:
        return step in self._getters

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._getters))

    def __len__(self) -> int:
        return len(self._getters)

    def __repr__(self) -> str:
        return f"Snapshots(steps={reprlib.repr(list(self))})"


def _edges(steps: Int[np.ndarray, " point"], parts: int) -> Int[np.ndarray, " edge"]:
    """Parts of as many points, or of as many steps where an extension has spaced them anew."""
    points, parts = len(steps), min(parts, len(steps))
    if points:
        units = steps // np.gcd.reduce(steps.astype(np.int64))
        if (units != np.arange(1, points + 1) * units[-1] // points).any():
            return np.unique(
                np.searchsorted(units * parts, np.arange(parts + 1) * units[-1], "right")
            )
    return np.arange(parts + 1) * points // max(parts, 1)


def _sums(
    curve: Shaped[np.ndarray, " point"], edges: Int[np.ndarray, " edge"]
) -> Shaped[np.ndarray, " part"]:
    return np.add.reduceat(curve, edges[:-1])


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
