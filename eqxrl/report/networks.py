"""Say which network is about to train. A settings file need not show it."""

from typing import Any

from eqxrl.settings import show
from eqxrl.terminal import printable

_MOST_LISTED = 3


def describe_networks(configs: list[dict[str, Any]]) -> str:
    """One line for the networks that the settings of these configs ask for."""
    networks = list(dict.fromkeys(map(_describe, configs)))
    if len(networks) > _MOST_LISTED:
        networks[_MOST_LISTED:] = [f"and {len(networks) - _MOST_LISTED} more"]
    return f"Network{'s' if len(networks) > 1 else ''}: {'; '.join(networks)}"


def _describe(settings: dict[str, Any]) -> str:
    kind, memory, size = (settings.get(name) for name in ("network", "memory", "memory_size"))
    parts = [show(kind) if kind else "the agent's own"]
    if memory:
        parts.append(f"{show(memory)} memory" + (f" of {show(size)}" if size else ""))
    elif kind and not show(kind).startswith("<"):  # a user's own network may have any
        parts.append("no memory")
    if (sizes := settings.get("hidden_sizes")) is not None:
        parts.append(f"hidden sizes {show(sizes)}")
    if (depth := settings.get("frame_stack", 1)) != 1:
        parts.append(f"{show(depth)} frames")
    if settings.get("channels_first"):
        parts.append("channels first")
    if activation := settings.get("activation"):
        parts.append(show(activation))
    return printable(", ".join(parts))
