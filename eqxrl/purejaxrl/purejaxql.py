"""The keys of purejaxql, where PQN's authors keep it, as eqxrl's settings.

A key that the agent has as a setting of its own is always left alone.
"""

from collections.abc import Collection
from typing import Any

from eqxrl.errors import InputError
from eqxrl.settings import Description, Limits, make_setting, show, without_repeats

Pairs = list[tuple[str, Any]]

SIGNS = ("total_timesteps_decay", "total_timesteps_real", "eps_decay", "lambda", "norm_type")
"""Keys that tell its files from others."""

_RENAMED = {
    "eps_start": "epsilon_start",
    "eps_finish": "epsilon_finish",
    "eps_decay": "epsilon_anneal_fraction",
    "num_epochs": "update_epochs",
    "lambda": "q_lambda",
    "rew_scale": "reward_scale",
}
# For each: its type, the one value that asks for nothing more, and what any other runs into.
LACKING = {
    "eps_test": (float, 0, "evaluates greedily"),
    "hyp_tune": (bool, False, "searches with trials=N and distributions instead"),
    "num_rnn_layers": (int, 1, "has one recurrent layer"),
    # Agents that have these as settings of their own take them.
    "add_last_action": (bool, False, "adds the last action only in PQN"),
    "memory_window": (str, None, "has a window only in PQN"),
}
# The same, for an agent other than PQN.
_NORMS = {
    "norm_input": (bool, False, "has batch norm on the input only in PQN"),
    "norm_type": (str, "layer_norm", "has a choice of norm only in PQN"),
}
LACKING |= _NORMS
# Its logging, and a shortcut for resets that eqxrl does not need.
_IGNORED = (
    *("alg_name", "save_path", "wandb_log_all_seeds", "wandb_log_interval", "log_achievements"),
    *("wandb_log_during_training", "use_optimistic_resets", "optimistic_reset_ratio"),
    "num_updates_decay",
)
_RECURRENT = {"memory_window", "num_rnn_layers"}
HORIZONS = SIGNS[:2]  # the second is the older name
SIZES = ("hidden_size", "num_layers")
_TEST_LENGTHS = ("test_num_steps", "test_length")  # eqxrl evaluates whole episodes
TESTS = (
    *("test_during_training", "test_interval", "test_num_envs", "test_envs"),
    *_TEST_LENGTHS,
)


def unnested(pairs: Pairs) -> Pairs:
    """Hydra puts most keys under `alg`, and those win over the ones at the top."""
    inner = [(key[len("alg.") :], x) for key, x in pairs if key.lower().startswith("alg.")]
    names = {key.lower() for key, _ in inner}
    outer = [(key, x) for key, x in pairs if not key.lower().startswith("alg.")]
    return [*((key, x) for key, x in outer if key.lower() not in names), *inner]


def with_its_defaults(pairs: Pairs, agent: str, known: Collection[str], envs: list[str]) -> Pairs:
    """If this is a file of purejaxql, add what its scripts do about keys that are left out."""
    values = {key.lower(): value for key, value in pairs}
    name = "" if "alg_name" in known else show(values.get("alg_name", "")).lower()
    if "vdn" in name:
        raise InputError(f"ALG_NAME={name}: eqxrl has no multi-agent PQN.")
    agents = ("ppo", "dqn", "pqn", "sac", "td3")
    if name[:3] in agents and agent in agents and name[:3] != agent:
        raise InputError(f"ALG_NAME={name}: its settings are not for {agent}.")
    if not _is_its_file(pairs, known):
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
    if not values.keys() & {*SIZES, "hidden_sizes", "network"}:
        # MinAtar has a script of its own, whose network takes no sizes.
        is_minatar = [env.lower().endswith("-minatar") for env in envs]
        if any(is_minatar) and not all(is_minatar):
            raise InputError("ENV_NAME: MinAtar has a network of its own, so sweep it apart.")
        defaults |= {"network": "conv"} if any(is_minatar) else {"hidden_sizes": [128, 128]}
    return [*pairs, *defaults.items()]


def translate(pairs: Pairs, known: Collection[str]) -> tuple[Pairs, list[str]]:
    """The pairs with its keys translated, and the keys that have no effect here."""
    taken = {*LACKING, *_IGNORED}
    taken |= {name for name, setting in _RENAMED.items() if setting in known}
    taken |= {*HORIZONS, *SIZES} if "q_lambda" in known else set()
    taken |= set(TESTS) if "eval_points" in known else set()
    taken -= set(known)
    if "lambda" in taken and "lambda" in (key.lower() for key, _ in pairs):
        pairs = _without_switch(pairs)
    given = without_repeats([(key.lower(), x) for key, x in pairs if key.lower() in taken])
    rest = [(key, x) for key, x in pairs if key.lower() not in taken]
    others = {key.lower(): x for key, x in rest}
    norms = _norms(given) if "norm" in known else {}
    for name, (kind, plain, lack) in LACKING.items():
        if name in _NORMS and "norm" in known:
            continue
        if name in given and _read(name, given[name], kind) != plain:
            raise InputError(f"{name.upper()}={show(given[name])}: eqxrl {lack}.")
    settings = {setting: given[name] for name, setting in _RENAMED.items() if name in given}
    settings |= norms | _sizes(given) | _decay(given, others) | _tests(given, others)
    return [*rest, *settings.items()], [
        name.upper() for name in given if name in (*_IGNORED, *_TEST_LENGTHS)
    ]


def _without_switch(pairs: Pairs) -> Pairs:
    """Beside `LAMBDA`, its `Q_LAMBDA` is no number but chooses the loss."""
    values = {key.lower(): show(value).lower() for key, value in pairs}
    if values.get("q_lambda") == "false":
        if any(_read(x, values.get(x, 0), int) != 1 for x in ("num_minibatches", "num_epochs")):
            raise InputError(
                "Q_LAMBDA=false: eqxrl takes its targets once per rollout. That stands in for it "
                "only with NUM_MINIBATCHES=1 and NUM_EPOCHS=1."
            )
        pairs = [(key, 0 if key.lower() == "lambda" else value) for key, value in pairs]
    is_switch = values.get("q_lambda") in ("true", "false")
    return [(key, x) for key, x in pairs if key.lower() != "q_lambda" or not is_switch]


def _norms(given: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    if "norm_input" in given:
        settings["normalize_input"] = _read("norm_input", given["norm_input"], bool)
    if "norm_type" in given:
        name = show(given["norm_type"]).lower()
        settings["norm"] = "none" if name == "null" else name.removesuffix("_norm")
    return settings


def _sizes(given: dict[str, Any]) -> dict[str, Any]:
    if not given.keys() & SIZES:
        return {}
    width = read_count("hidden_size", given.get("hidden_size", 128))
    depth = _read("num_layers", given.get("num_layers", 2), int, Limits(at_least=0, at_most=1000))
    return {"hidden_sizes": [width] * depth}


def _decay(given: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Its schedules span a number of steps of their own, and eqxrl's span the run."""
    name = next((name for name in HORIZONS if name in given), None)
    if name is None:
        return {}

    def count(key: str, values: dict[str, Any]) -> int:
        if key not in values:
            raise InputError(f"{name.upper()} needs {key.upper()} beside it.")
        return read_count(key, values[key])

    horizon, total = count(name, given), count("total_timesteps", others)
    if horizon == total:
        return {}
    batch = count("num_envs", others) * count("num_steps", others)
    stretch = (horizon // batch) / max(total // batch, 1)
    anneals = others.get("lr_linear_decay", others.get("anneal_lr", True))
    if stretch != 1 and _read("lr_linear_decay", anneals, bool):
        raise InputError(
            f"{name.upper()}={horizon}: eqxrl decays the learning rate over the run, which is "
            f"TOTAL_TIMESTEPS={total}. Make them equal, or set LR_LINEAR_DECAY to false."
        )
    if "eps_decay" not in given:
        raise InputError(f"{name.upper()} needs EPS_DECAY beside it.")
    share = float(str(_read("eps_decay", given["eps_decay"], float)))
    return {"epsilon_anneal_fraction": share * stretch}


def _tests(given: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for name in given.keys() & {"test_num_envs", "test_envs"}:
        is_blank = show(given[name]).lower() in ("", "null", "~")
        episodes = others.get("num_envs", 128) if is_blank else given[name]
        settings["eval_episodes"] = read_count(name, episodes)
    if not _read("test_during_training", given.get("test_during_training", False), bool):
        return settings
    if "test_interval" not in given:
        raise InputError("TEST_DURING_TRAINING needs TEST_INTERVAL beside it.")
    share = _read("test_interval", given["test_interval"], float, Limits(above=0, at_most=1))
    return settings | {"eval_points": int(1 / float(str(share)) + 1e-6)}


def _is_its_file(pairs: Pairs, known: Collection[str]) -> bool:
    own = {*SIGNS, *_RENAMED, *SIZES, "alg_name"} - set(known)
    return "q_lambda" in known and any(key.lower() in own for key, _ in pairs)


def read_count(name: str, value: Any) -> int:
    return _read(name, value, int, Limits(at_least=1))


def _read(name: str, value: Any, kind: type, limits: Limits = Limits()) -> Any:  # noqa: B008
    setting = make_setting(name.upper(), kind, None, Description("", limits))
    assert setting
    return setting(show(value) if kind is str else value)
