"""Merge the settings of a file and of the command line, each under its proper name.

A file or a run folder may be someone else's. So a setting that would import a module, open a path
or choose where results go counts only if it is typed.

A run folder's `config.yaml` counts as part of that folder. Its `start_from`, and any env parameter
that holds a slash, a backslash or a colon, are refused unless typed. Its `out`, `resume`, `wandb_`
settings and those for several machines are ignored.
"""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from eqxrl.cli.arguments import errors_about, flatten, read_settings_file, refuse_bare_comma
from eqxrl.cli.devices import HostOptions
from eqxrl.envs.params import ENV_PARAMS, RANDOMIZE, displaced_by, in_env_params
from eqxrl.envs.registry import full_name
from eqxrl.errors import InputError, match_name
from eqxrl.experiments.axes import listed_seeds
from eqxrl.purejaxrl import purejaxql
from eqxrl.purejaxrl.keys import env_names, translate, with_implied
from eqxrl.settings import ANNEAL, Pairs, settings_of, show, split_commas, without_repeats
from eqxrl.storage.documents import Entries
from eqxrl.storage.files import refuse_links
from eqxrl.storage.records import EXTENDED_FROM, LENGTH, PLAN, SUMMARY
from eqxrl.storage.run_folder import CONFIG, UPLOADS

SWEEP = "sweep"
EVAL_ENV_PARAMS = f"eval_{ENV_PARAMS}"
_DESTINATIONS = {*UPLOADS, *settings_of(HostOptions), "out", "resume", "compilation_cache"}

Values = dict[str, Any]

_log = logging.getLogger("eqxrl")


def gather(agent: str, known: list[str], typed: Pairs) -> Values:
    """The typed settings, over those of the file that `config` names. `known` are the names."""
    typed = purejaxql.unnested(typed)
    file = canonical([(key, x) for key, x in typed if key.lower() == "config"], known).get("config")
    if show(file).lower() in ("null", "none"):
        in_file, values = [], canonical(typed, known)
    else:
        path = Path(show(file)).expanduser()
        if of_a_run := _is_of_a_run(path):
            refuse_links(path.parent)
        in_file, typed = purejaxql.with_typed(_read_config(path, known), typed, known)
        values = canonical(typed, known)
        with errors_about(path):
            stored = from_file(agent, known, in_file, env_names(typed))
            values = under_typed(stored, values, of_a_run=of_a_run)
    if "ENV_NAME" in dict(in_file) and "bootstrap_truncation" in set(known) - set(values):
        _log.warning(
            "Time limits are bootstrapped. Add bootstrap_truncation=false to match PureJaxRL."
        )
    values = purejaxql.with_horizon(values, in_file, typed, known)
    return with_implied(values, in_file + typed, known)


def _read_config(path: Path, known: list[str]) -> Pairs:
    """A record of a run may keep its settings under `config`, beside its results."""
    pairs = read_settings_file(path)
    nested = [(key[len("config.") :], x) for key, x in pairs if key.lower().startswith("config.")]
    if nested and (beside := [key for key, _ in pairs if key.lower() in known]):
        raise InputError(f"{path}: {beside[0]} is outside config, which holds the other settings.")
    return purejaxql.unnested(nested or pairs)


def canonical(pairs: Pairs, known: list[str]) -> Values:
    """Each key as its setting spells it. Env parameters are matched once the env is known."""
    prefixes = (ENV_PARAMS, EVAL_ENV_PARAMS) if "eval_env" in known else (ENV_PARAMS,)

    def spell(key: str) -> str:
        if in_env_params(key).lower().startswith(prefixes):
            return in_env_params(key).lower()
        if key.lower().startswith(ANNEAL) and "anneal" in known:
            return key.lower()
        if in_env_params(f"{key}.").lower().startswith(tuple(x + RANDOMIZE for x in prefixes)):
            raise InputError(f"{key} takes a name and a value, as in {key}.gravity=uniform(5,15).")
        if f"{key.lower()}." in prefixes:
            raise InputError(f"{key} takes a name and a value, as in {key}.gravity=5.")
        return match_name("setting", key, known)

    values = without_repeats([(spell(key), value) for key, value in translate(pairs, known)])
    return values | {x: _in_full(values[x]) for x in ("env", "eval_env", "recipe") if x in values}


def _in_full(envs: Any) -> Any:
    """Each env of a list or sweep under its full name, by which recipes and run folders know it."""
    if isinstance(envs, list):
        return list(map(_in_full, envs))
    if isinstance(envs, str) and not envs.startswith("<"):
        return re.sub(r"[\w/-]+", lambda word: full_name(word[0]), envs)
    return envs


def from_file(agent: str, known: list[str], pairs: Pairs, typed_envs: Sequence[str] = ()) -> Values:
    """A file's settings. An axis is `sweep.NAME`, and a list of configs is `sweep`."""
    known = [name for name in known if name != "config"]
    axes = [(key[len(SWEEP) + 1 :], x) for key, x in pairs if key.lower().startswith(f"{SWEEP}.")]
    rest = [(key, x) for key, x in pairs if not key.lower().startswith(f"{SWEEP}.")]
    for key, value in rest:
        refuse_bare_comma(key, value)
        if key.lower() == "agent" and show(value).lower() != agent:
            raise InputError(f"its settings are for {show(value)}, not {agent}.")
    rest = purejaxql.with_defaults(rest, agent, known, [*typed_envs] or env_names(pairs))
    values = canonical(rest, [*known, "agent", SWEEP, EXTENDED_FROM])
    for name, axis in _canonical_swept(axes, known).items():
        if name in values:
            raise InputError(f"{name} is set to {show(values[name])}, and is also under {SWEEP}.")
        values[name if name == "seed" else f"{SWEEP}.{name}"] = axis
    if SWEEP in values:
        configs = values[SWEEP]
        if not (isinstance(configs, list) and all(isinstance(x, Entries) for x in configs)):
            raise InputError(f"{SWEEP} must hold a list for each setting, or a list of configs.")
        values[SWEEP] = [_canonical_swept(flatten(config), known) for config in configs]
    return values


def _canonical_swept(pairs: Pairs, known: list[str]) -> Values:
    purejaxql.refuse_swept(pairs, known)
    return canonical(pairs, known)


def under_typed(stored: Values, typed: Values, *, of_a_run: bool) -> Values:
    """A file's settings, with the command line's over them. Some count only if they are typed."""
    if of_a_run:
        stored = _without_destinations(stored, typed)
    needed = _to_be_typed(stored, of_a_run=of_a_run)
    # Typing the file's own values only confirms them, and leaves its sweep as it is.
    confirmed = {x for x in needed if x in typed and set(_listed(typed[x])) == set(needed[x])}
    values = _override(stored, {x: typed[x] for x in typed if x not in confirmed})
    refuse_untyped(values, typed, of_a_run=of_a_run)
    return values


def _override(earlier: Values, later: Values) -> Values:
    """A later value also takes the place of an axis, and of its entries in a list of configs.

    A later `total_timesteps` drops `extended_from`, and so gives one unbroken run.
    """
    gone = {*later, *displaced_by(later), *([EXTENDED_FROM] if LENGTH in later else [])}
    if "anneal" in later:
        named = (key for config in (earlier, *earlier.get(SWEEP, [])) for key in config)
        gone |= {key.removeprefix(f"{SWEEP}.") for key in named if ANNEAL in key}
    values = {key: x for key, x in earlier.items() if key.removeprefix(f"{SWEEP}.") not in gone}
    if SWEEP in values:
        values[SWEEP] = [{x: c[x] for x in c if x not in gone} for c in values[SWEEP]]
    if len({show(x["env"]).lower() for x in (earlier, later) if "env" in x}) > 1:
        values = _without_env_params(values, earlier["env"])
    if listed_seeds(later.get("seed")):
        values.pop("seeds", None)
    if "seeds" in later and listed_seeds(values.get("seed")):
        del values["seed"]
    return values | later


def _without_env_params(values: Values, env: Any) -> Values:
    of_env = (ENV_PARAMS, ANNEAL + ENV_PARAMS)
    kept = {x: values[x] for x in values if not x.removeprefix(f"{SWEEP}.").startswith(of_env)}
    if len(kept) < len(values):
        _log.warning(
            f"The file's env_params are those of {show(env)}, so another env does not get them."
        )
    return kept


def _is_of_a_run(path: Path) -> bool:
    """Whether this settings file is a run folder's record of itself."""
    return path.name == CONFIG and any((path.parent / name).exists() for name in (SUMMARY, PLAN))


def _without_destinations(stored: Values, typed: Values) -> Values:
    """A run folder says what to train, but not where its results go."""
    if show(stored.get("wandb_mode", "disabled")) != "disabled" and "wandb_mode" not in typed:
        _log.warning(
            "Nothing goes to Weights & Biases unless you type it. The folder's run had: "
            f"{upload_words(stored)}"
        )
    return {name: value for name, value in stored.items() if name not in _DESTINATIONS}


def upload_words(values: Values) -> str:
    given = {name: show(values.get(name)) for name in UPLOADS}
    return shlex.join(f"{x}={given[x]}" for x in given if given[x] not in ("null", "disabled"))


def refuse_untyped(values: Values, typed: Collection[str] = (), *, of_a_run: bool = True) -> None:
    """Refuse the stored settings that count only if typed, and say what to type."""
    needed = _to_be_typed(values, of_a_run=of_a_run)
    untyped = {name: needed[name] for name in needed if name not in typed}
    if not untyped:
        return
    words = shlex.join(f"{name}={','.join(values)}" for name, values in untyped.items())
    imports = untyped.keys() & {"env", "eval_env"}
    cause = "imports no module that a file names" if imports else "opens no path that a run names"
    raise InputError(f"eqxrl {cause}. If you trust it, add to the command: {words}")


def _to_be_typed(stored: Values, *, of_a_run: bool) -> dict[str, list[str]]:
    """The settings that would import a module or lead out of a run folder, with their values."""
    texts = defaultdict(list)
    for config in (stored, *stored.get("sweep", [])):
        for key, value in config.items():
            texts[key.removeprefix("sweep.")] += _listed(value) if key != "sweep" else []
    return {
        name: list(dict.fromkeys(values))
        for name, values in texts.items()
        if any(_names_a_module(name, x) or (of_a_run and _names_a_path(name, x)) for x in values)
    }


def _listed(value: Any) -> list[str]:
    """The values of an axis as text, or else the one value."""
    return list(map(show, value)) if isinstance(value, list) else split_commas(show(value))


def _names_a_module(name: str, text: str) -> bool:
    """As `gymnasium/MODULE:NAME` does."""
    return name in ("env", "eval_env") and ":" in text


def _names_a_path(name: str, text: str) -> bool:
    """An env's constructor may open a path or an address, such as MuJoCo's `xml_file`."""
    if name == "start_from":
        return text != "null" and not re.fullmatch(r"<\w+>", text)
    return name.removeprefix("eval_").startswith(ENV_PARAMS) and bool(re.search(r"[/\\:]", text))
