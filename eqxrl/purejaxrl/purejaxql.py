"""The config keys of purejaxql, where PQN's authors keep it, as eqxrl's settings.

A key that the agent has as a setting of its own is always left alone.
"""

import logging
from collections.abc import Collection
from typing import Any

from eqxrl.errors import InputError
from eqxrl.settings import Pairs, parse_value, plain, show, without_repeats

Values = dict[str, Any]

# How many steps the schedules span. The second is the older name.
_HORIZONS = ("total_timesteps_decay", "total_timesteps_real")
DISTINCTIVE_KEYS = (*_HORIZONS, "eps_decay", "lambda", "norm_type")

_RENAMED = {
    "eps_start": "epsilon_start",
    "eps_finish": "epsilon_finish",
    "eps_decay": "epsilon_anneal_fraction",
    "num_epochs": "update_epochs",
    "lambda": "q_lambda",
    "rew_scale": "reward_scale",
}
# For each: its type, the one value that asks for nothing more, and what any other runs into.
_UNSUPPORTED = {
    "eps_test": (float, 0, "evaluates greedily"),
    "hyp_tune": (bool, False, "searches with trials=N and distributions instead"),
    "num_rnn_layers": (int, 1, "has one recurrent layer"),
    # Agents that have these as settings of their own take them.
    "add_last_action": (bool, False, "adds the last action only in PQN"),
    "memory_window": (str, None, "has a window only in PQN"),
}
# The same, for an agent that has no setting `norm`.
_NORMS = {
    "norm_input": (bool, False, "has batch norm on the input only in PQN"),
    "norm_type": (str, "layer_norm", "has a choice of norm only in PQN"),
}
# Its logging, and a shortcut for resets that eqxrl does not need.
_IGNORED = (
    *("alg_name", "save_path", "wandb_log_all_seeds", "wandb_log_interval", "log_achievements"),
    *("wandb_log_during_training", "use_optimistic_resets", "optimistic_reset_ratio"),
    "num_updates_decay",
)
_RECURRENT = {"memory_window", "num_rnn_layers"}
_SIZES = ("hidden_size", "num_layers")
_TEST_LENGTHS = ("test_num_steps", "test_length")  # eqxrl evaluates whole episodes
_TESTS = ("test_during_training", "test_interval", "test_num_envs", "test_envs", *_TEST_LENGTHS)


def translate(pairs: Pairs, known: Collection[str]) -> tuple[Pairs, list[str]]:
    """The pairs with its keys translated, and the keys that have no effect here.

    The horizon of the schedules is left out, for `with_horizon` to apply.
    """
    taken = {*_UNSUPPORTED, *_NORMS, *_IGNORED}
    taken |= {name for name, setting in _RENAMED.items() if setting in known}
    taken |= {*_HORIZONS, *_SIZES} if "q_lambda" in known else set()
    taken |= set(_TESTS) if "eval_points" in known else set()
    taken -= set(known)
    if "lambda" in taken and "lambda" in _names(pairs):
        pairs = _without_switch(pairs)
    given = without_repeats([(key.lower(), x) for key, x in pairs if key.lower() in taken])
    rest = [(key, x) for key, x in pairs if key.lower() not in taken]

    unsupported = _UNSUPPORTED if "norm" in known else _UNSUPPORTED | _NORMS
    for name, (kind, harmless, limitation) in unsupported.items():
        if name in given and _read(name, given[name], kind) != harmless:
            raise InputError(f"{name.upper()}={show(given[name])}: eqxrl {limitation}.")
    settings = {setting: given[name] for name, setting in _RENAMED.items() if name in given}
    settings |= _norms(given) if "norm" in known else {}
    settings |= _sizes(given) | _evaluation(given, _by_name(rest).get("num_envs", 128))
    ignored = [name.upper() for name in given if name in (*_IGNORED, *_TEST_LENGTHS)]
    return [*rest, *settings.items()], ignored


def unnested(pairs: Pairs) -> Pairs:
    """Hydra puts most keys under `alg`, and those win over the ones at the top."""
    inner = [(key[len("alg.") :], x) for key, x in pairs if key.lower().startswith("alg.")]
    outer = [(key, x) for key, x in pairs if not key.lower().startswith("alg.")]
    return [*_without(outer, _names(inner)), *inner]


def with_typed(in_file: Pairs, typed: Pairs, known: Collection[str]) -> tuple[Pairs, Pairs]:
    """Move into the file the typed keys that are read along with others, such as `NUM_LAYERS`."""
    names = {*_SIZES, *_TESTS, *_UNSUPPORTED, *_NORMS} - set(known)
    moved = [(key, value) for key, value in typed if key.lower() in names]
    return [*_without(in_file, _names(moved)), *moved], _without(typed, names)


def refuse_swept(swept: Pairs, known: Collection[str]) -> None:
    """A config of a sweep is translated alone, where these keys would lack their companions."""
    for key, _ in swept:
        if key.lower() in {*_SIZES, *_HORIZONS} - set(known):
            setting = "hidden_sizes" if key.lower() in _SIZES else "epsilon_anneal_fraction"
            raise InputError(f"{key} cannot be swept. Sweep {setting} instead.")


def with_defaults(pairs: Pairs, agent: str, known: Collection[str], envs: list[str]) -> Pairs:
    """If this is a file of purejaxql, add what its scripts do about keys that are left out."""
    values = _by_name(pairs)
    name = "" if "alg_name" in known else show(values.get("alg_name", "")).lower()
    if "vdn" in name:
        raise InputError(
            f"ALG_NAME={name}: eqxrl cannot read purejaxql's multi-agent configs. To train VDN, "
            "use `eqxrl pqn mixer=vdn` with eqxrl's own settings."
        )
    agents = ("ppo", "dqn", "pqn", "sac", "td3")
    if name[:3] in agents and agent in agents and name[:3] != agent:
        raise InputError(f"ALG_NAME={name}: its settings are not for {agent}.")
    own_keys = {*DISTINCTIVE_KEYS, *_RENAMED, *_SIZES, "alg_name"} - set(known)
    if "q_lambda" not in known or not values.keys() & own_keys:
        return pairs
    defaults = {}
    if ("rnn" in name or values.keys() & _RECURRENT) and "memory" not in values:
        defaults["memory"] = "lstm"
        # Only its script for Craftax has a switch for that. The other always does it.
        if "add_last_action" not in values and not any("craftax" in x.lower() for x in envs):
            defaults["add_last_action"] = True
    if not values.keys() & {"rew_scale", "reward_scale"}:
        defaults["reward_scale"] = 1
    if not values.keys() & {"lr_linear_decay", "anneal_lr"}:
        defaults["anneal_lr"] = False
    if not values.keys() & {*_SIZES, "hidden_sizes", "network"}:
        # MinAtar has a script of its own, whose network takes no sizes.
        is_minatar = [env.lower().endswith("-minatar") for env in envs]
        if any(is_minatar) and not all(is_minatar):
            raise InputError("ENV_NAME: MinAtar has a network of its own, so sweep it separately.")
        defaults |= {"network": "conv"} if any(is_minatar) else {"hidden_sizes": [128, 128]}
    return [*pairs, *defaults.items()]


def with_horizon(values: Values, in_file: Pairs, typed: Pairs, known: Collection[str]) -> Values:
    """Its schedules span a number of steps of their own, and eqxrl's span the run.

    `values` are the file's settings and the typed ones, translated and merged.
    """
    given = [(key, x) for key, x in in_file + typed if key.lower() in set(_HORIZONS) - set(known)]
    if not given:
        return values
    key, horizon = given[-1][0].upper(), _count(*given[-1])
    if _equals(values.get("total_timesteps"), horizon):
        return values
    spans_the_file = _equals(_by_name(in_file).get("total_timesteps"), horizon)
    if spans_the_file and key.lower() not in _names(typed):
        logging.getLogger("eqxrl").warning(
            f"The schedules stretch with total_timesteps. To keep their length, give {key} too."
        )
        return values

    def fixed(name: str) -> Any:
        is_swept = f"sweep.{name}" in values or any(name in x for x in values.get("sweep", []))
        if is_swept or "," in show(values.get(name)):
            raise InputError(f"{name} must be one value while {key} is not the run's length.")
        if name not in values:
            raise InputError(f"{key} needs {name.upper()} beside it.")
        return values[name]

    total, num_envs, num_steps = (
        _count(name, fixed(name)) for name in ("total_timesteps", "num_envs", "num_steps")
    )
    stretch = (horizon // (num_envs * num_steps)) / max(total // (num_envs * num_steps), 1)
    if stretch != 1 and _read("lr_linear_decay", fixed("anneal_lr"), bool):
        raise InputError(
            f"{key}={horizon}: eqxrl decays the learning rate over the run, which is "
            f"TOTAL_TIMESTEPS={total}. Make them equal, or set LR_LINEAR_DECAY to false."
        )
    names = _names(in_file + typed)
    if "eps_decay" not in names or "epsilon_anneal_fraction" in names:
        raise InputError(f"{key} needs EPS_DECAY beside it, and no epsilon_anneal_fraction.")
    share = _read("eps_decay", fixed("epsilon_anneal_fraction"), float)
    return values | {"epsilon_anneal_fraction": share * stretch}


def _without_switch(pairs: Pairs) -> Pairs:
    """Beside `LAMBDA`, its `Q_LAMBDA` is no number but chooses the loss."""
    values = {key.lower(): show(value).lower() for key, value in pairs}
    if values.get("q_lambda") == "false":
        if any(_read(x, values.get(x, 0), int) != 1 for x in ("num_minibatches", "num_epochs")):
            raise InputError(
                "Q_LAMBDA=false: eqxrl computes targets once per rollout, which is equivalent "
                "only with NUM_MINIBATCHES=1 and NUM_EPOCHS=1."
            )
        pairs = [(key, 0 if key.lower() == "lambda" else value) for key, value in pairs]
    is_switch = values.get("q_lambda") in ("true", "false")
    return [(key, x) for key, x in pairs if key.lower() != "q_lambda" or not is_switch]


def _norms(given: Values) -> Values:
    settings = {}
    if "norm_input" in given:
        settings["normalize_input"] = _read("norm_input", given["norm_input"], bool)
    if "norm_type" in given:
        name = show(given["norm_type"]).lower()
        settings["norm"] = "none" if name == "null" else name.removesuffix("_norm")
    return settings


def _sizes(given: Values) -> Values:
    if not given.keys() & _SIZES:
        return {}
    width = _count("hidden_size", given.get("hidden_size", 128))
    depth = _read("num_layers", given.get("num_layers", 2), int, at_least=0, at_most=1000)
    return {"hidden_sizes": [width] * depth}


def _evaluation(given: Values, num_envs: Any) -> Values:
    settings = {}
    for name in given.keys() & {"test_num_envs", "test_envs"}:
        is_blank = show(given[name]).lower() in ("", "null", "~")
        settings["eval_episodes"] = _count(name, num_envs if is_blank else given[name])
    if not _read("test_during_training", given.get("test_during_training", False), bool):
        return settings
    if "test_interval" not in given:
        raise InputError("TEST_DURING_TRAINING needs TEST_INTERVAL beside it.")
    share = _read("test_interval", given["test_interval"], float, above=0, at_most=1)
    return settings | {"eval_points": int(1 / share + 1e-6)}


def _read(name: str, value: Any, kind: type, **limits: float) -> Any:
    return plain(parse_value(name.upper(), show(value) if kind is str else value, kind, **limits))


def _count(name: str, value: Any) -> int:
    return _read(name, value, int, at_least=1)


def _equals(value: Any, count: int) -> bool:
    try:
        return _count("", value) == count
    except InputError:  # it is swept, or is refused where it is used
        return False


def _by_name(pairs: Pairs) -> Values:
    return {key.lower(): value for key, value in pairs}


def _names(pairs: Pairs) -> set[str]:
    return set(_by_name(pairs))


def _without(pairs: Pairs, names: Collection[str]) -> Pairs:
    return [(key, value) for key, value in pairs if key.lower() not in names]
