"""Every private or experimental API of JAX and of the env suites that eqxrl uses.

When a new release of one of them breaks eqxrl, look here first. Each is imported on first use, so
`import eqxrl` needs none of them, and one that has gone breaks only the feature that calls it.
"""

import contextlib
import functools
import importlib
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from eqxrl.errors import import_extra

# JAX


def dce_jaxpr(
    jaxpr: Any, used_outputs: Sequence[bool] | None = None, *, keep_inputs: bool = False
) -> tuple[Any, list[bool]]:
    """The jaxpr without dead code, and for each of its inputs whether that is still there.

    By default every output counts as used.
    """
    from jax.interpreters import partial_eval

    if used_outputs is None:
        used_outputs = [True] * len(jaxpr.outvars)
    return partial_eval.dce_jaxpr(jaxpr, used_outputs, instantiate=keep_inputs)


def eval_jaxpr(jaxpr: Any, consts: Sequence[Any], *arguments: Any) -> list[Array]:
    from jax import core

    return core.eval_jaxpr(jaxpr, consts, *arguments)


def outside_any_trace() -> contextlib.AbstractContextManager[Any]:
    """Within this block JAX computes at once, so what is built there holds no tracer."""
    from jax import core

    return core.eval_context()


def xla_metadata_call(function: Callable[..., Any], **attributes: str) -> Callable[..., Any]:
    """`function` as a single call in XLA's program, with these frontend attributes."""
    from jax.experimental import scheduling_groups

    return scheduling_groups.xla_metadata_call(function, **attributes)  # pyright: ignore[reportPrivateImportUsage]


def buffer_callback(callback: Callable[..., None], shapes: Any, **options: Any) -> Any:
    """A host callback `callback(context, outputs, *inputs)` that writes into XLA's own arrays."""
    from jax.experimental.buffer_callback import buffer_callback

    return buffer_callback(callback, shapes, **options)


def io_callback(callback: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    from jax.experimental import io_callback

    return io_callback(callback, shapes, *arguments)


def start_cpu_backend() -> None:
    """JAX puts a callback's arguments on a CPU device, and `JAX_PLATFORMS=cuda` leaves it none."""
    from jax.extend.backend import backends
    from jaxlib import xla_client

    if "cpu" not in backends():
        backends().setdefault("cpu", xla_client.make_cpu_client())


def distributed_client() -> Any:
    """The client of the key-value store that `jax.distributed.initialize` starts, or `None`."""
    from jax._src.distributed import global_state

    return global_state.client


def slurm_coordinator() -> str:
    """The `HOST:PORT` that JAX chooses for the first process of a Slurm job."""
    from jax._src.clusters.slurm_cluster import SlurmCluster

    return SlurmCluster.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))


def reset_compilation_cache() -> None:
    """Have JAX read the settings of its persistent cache again."""
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()


# Brax and MuJoCo Playground

BRAX_MODEL, PLAYGROUND_MODEL = "sys", "_mjx_model"
"""The attribute in which each suite's env keeps its physical model."""


def brax_env_classes(brax_envs: types.ModuleType) -> dict[str, type]:
    return brax_envs._envs


def playground_config(env: Any) -> Any:
    return getattr(env, "_config", {})


def playground_has_robot_models() -> bool:
    return _playground_source("mjx_env").MENAGERIE_PATH.exists()


def batch_of_models(wrapper: Any, model_attribute: str) -> tuple[Any, Any]:
    """The models that either suite's domain randomisation wrapper holds, and their `in_axes`."""
    return getattr(wrapper, f"_{model_attribute.lstrip('_')}_v"), wrapper._in_axes


def patch_brax() -> None:
    _allow_old_clip(import_extra("brax.fluid", "brax", "An env of brax"))  # the swimmer's drag


def patch_playground() -> None:
    for module in ("leap_hand.reorient", "franka_emika_panda_robotiq.push_cube"):
        _allow_old_clip(_playground_source(f"manipulation.{module}"))
    # Its reachers compare versions as text, and so call a method that MuJoCo has renamed.
    spec = _mujoco().MjSpec
    spec.find_body = getattr(spec, "find_body", spec.body)


def _allow_old_clip(module: Any) -> None:
    """For a module that calls `jp.clip` with `a_min` or `a_max`, which JAX has dropped."""

    def clip(x: Array, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Array:
        return jnp.clip(x, **{"min": a_min, "max": a_max, **bounds})

    module.jp = types.SimpleNamespace(**vars(jnp) | {"clip": clip})


def _playground_source(module: str) -> Any:
    return import_extra(f"mujoco_playground._src.{module}", "playground", "An env of playground")


def _mujoco(module: str = "") -> Any:
    return import_extra(f"mujoco{module}", "playground", "An env of playground")


# MJX


def mjx_backend_data(data: Any) -> Any:
    """The part of an `mjx.Data` that only its back end, such as Warp, reads."""
    return data._impl


def with_mjx_backend_data(data: Any, backend_data: Any) -> Any:
    return data.replace(_impl=backend_data)


def warp_shared_fields() -> Any:
    """The names in Warp's data that all of its worlds share."""
    return _mujoco(".mjx.warp.types").DATA_NON_VMAP


# Jumanji

JUMANJI_INNER = "_env"
"""The attribute in which a wrapper keeps the env that it wraps."""


def jumanji_entry(registration: types.ModuleType, name: str) -> Any:
    return registration._REGISTRY[name]


def jumanji_figure(env: Any, viewer: Any, state: Any) -> Any:
    """The figure that `env.render` would show. Not every `render` returns its viewer's array."""
    from unittest import mock

    import matplotlib.pyplot as plt

    shown, unshown = [], functools.partial(viewer._get_fig_ax, show=False)
    with plt.ioff(), mock.patch.multiple(viewer, _display=shown.append, _get_fig_ax=unshown):
        env.render(jax.tree.map(jnp.asarray, state))
    [figure] = shown
    return figure


def overcooked_image(raw: Any, state: Any) -> Any:
    """JaxMARL's public methods only show it in a window, or write a file."""
    if not hasattr(state, "maze_map"):
        viewer = importlib.import_module("jaxmarl.viz.overcooked_v2_visualizer")
        return viewer.OvercookedV2Visualizer()._render_state(state)
    viewer = importlib.import_module("jaxmarl.viz.overcooked_visualizer")
    margin = raw.agent_view_size - 2
    return viewer.OvercookedVisualizer._render_grid(
        state.maze_map[margin:-margin, margin:-margin],
        agent_dir_idx=state.agent_dir_idx,
        agent_inv=state.agent_inv,
    )
