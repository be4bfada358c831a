"""Which of an env's parameters are written down.

A Python env's constructor may hold a key or a password. So of its keywords, only those that were
given to eqxrl are recorded, and a resume and `compare` know the others by their digests.
"""

import functools
from collections.abc import Collection
from typing import Any

from eqxrl.envs.hosted.gymnasium import GymnasiumEnv
from eqxrl.envs.interface import AbstractEnv
from eqxrl.settings import plain
from eqxrl.storage.fingerprints import digest_of

_NO_KEYWORDS = ("max_episode_steps", "subprocesses", "info_keys")


def recorded_params(env: AbstractEnv, given: Collection[str] = ()) -> dict[str, Any]:
    """As plain data. `given` names any that were given, though perhaps at their defaults."""
    params, hidden = plain(env.params), unrecorded_params(env)
    for name in (x for x in hidden if x.lower() not in map(str.lower, given)):
        if name not in _fixed_by_partial(env):
            del params[name]
        elif _holds_text(hidden[name]):  # its digest still tells two such envs apart
            params[name] = hide(hidden[name])
    return params


def unrecorded_params(env: AbstractEnv | None) -> dict[str, Any]:
    """The keywords that come from the constructor, its registration or a `functools.partial`."""
    if not isinstance(env, GymnasiumEnv):
        return {}
    told = {*env.changes.values, *_NO_KEYWORDS}
    return {name: plain(value) for name, value in env.params.items() if name not in told}


def hidden_params(env: AbstractEnv | None) -> dict[str, str]:
    """What may be written down of `unrecorded_params`."""
    return {name: hide(value) for name, value in unrecorded_params(env).items()}


def hide(value: Any) -> str:
    return f"<hidden_{digest_of(value)[:8]}>"


def _fixed_by_partial(env: AbstractEnv) -> Collection[str]:
    source = env.source.raw if isinstance(env, GymnasiumEnv) else None
    return source.keywords if isinstance(source, functools.partial) else ()


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str)
