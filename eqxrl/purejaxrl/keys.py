"""PureJaxRL's config keys, as eqxrl's settings."""

import logging
from collections.abc import Collection, Iterable
from typing import Any

_RENAMED = {
    "env_name": ["env"],
    "num_seeds": ["seeds"],
    "buffer_batch_size": ["batch_size"],
    "lr_linear_decay": ["anneal_lr"],
    "normalize_env": ["normalize_obs", "normalize_reward"],
    "entity": ["wandb_entity"],
    "project": ["wandb_project"],
}
# A switch for its own printing, and values that its scripts derive.
_IGNORED = ("debug", "num_updates", "minibatch_size", "obs_dim", "action_dim")
_LOGGING = ("wandb_mode", "entity", "project")


def translate(pairs: Iterable[tuple[str, Any]], known: Collection[str]) -> list[tuple[str, Any]]:
    """Rename PureJaxRL's keys and drop those without effect, unless `known` has such a setting."""
    translated, ignored, is_theirs = [], [], False
    for key, value in pairs:
        name = str(key).lower()
        is_theirs |= name == "env_name"
        idle = name in _IGNORED or (name in _LOGGING and "wandb_mode" not in known)
        if name not in known and (idle or name.startswith("benchmark")):
            ignored.append(key)
        elif name not in _LOGGING or value != "":  # its scripts leave these blank
            names = [key] if name in known else _RENAMED.get(name, [key])
            translated += [(str(each), value) for each in names]
    # Its DPO is a script of its own, so nothing else in that config names the objective.
    names = {key.lower() for key, _ in translated}
    if is_theirs and names & {"dpo_alpha", "dpo_beta"} and "objective" not in names:
        translated.append(("objective", "dpo"))
    if ignored:
        logging.getLogger("eqxrl").warning(
            "Ignored, having no effect here: %s.", ", ".join(ignored)
        )
    return translated
