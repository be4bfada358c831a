"""`export_policy`: convert a policy, check the model, and only then write it."""

import os
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.envs.registry import EnvLike
from eqxrl.envs.spaces import Space, zeros_of
from eqxrl.envs.teams import observed_space
from eqxrl.errors import InputError, import_extra
from eqxrl.exporting.checking import check
from eqxrl.exporting.convert import convert
from eqxrl.exporting.interface import ExportError, Interface
from eqxrl.policy import Policy, check_single, nest, trained_spaces
from eqxrl.settings import show
from eqxrl.storage.files import write_atomically
from eqxrl.training.evaluate import checked_env


def export_policy(
    path: str | os.PathLike[str], policy: Policy, *, env: EnvLike | None = None
) -> None:
    """Export a policy as an ONNX model that maps raw observations to greedy actions.

    ```python
    eqxrl.export_policy("policy.onnx", result.policy)
    session = onnxruntime.InferenceSession("policy.onnx")
    [action] = session.run(["action"], {"obs": np.zeros((1, 4), np.float32)})
    ```

    The model is written only if ONNX Runtime's outputs match the policy's. The entries of a dict
    observation become inputs of the same names. If one clashes with the name of an output or a
    memory, all of them get the prefix `obs/`.

    Args:
        path: The `.onnx` file to write. If export fails, an existing file is left unchanged.
        policy: One policy. Its observation statistics, bounds and masks go into the file.
        env: Needed only if your own network relies on the class of this env's observations, such
            as a named tuple. Without it, the network is given a dict.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"policy={show(policy)}: must be an eqxrl.Policy, such as result.policy.")
    check_single(policy)
    if (path := Path(path)).suffix.lower() != ".onnx":
        raise InputError(f"{path}: the name of an ONNX file must end in .onnx.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    import_extra("onnxruntime", "export", "Export")
    import_extra("jax2onnx", "export", "Export")
    numbers = filter(eqx.is_inexact_array, jax.tree.leaves((policy._network, policy.normalizer)))
    if any(np.isnan(leaf).any() for leaf in numbers):
        raise ExportError("it has diverged, and holds NaN")

    space = _whole_space(policy, env)
    with jax.default_matmul_precision("highest"):  # a GPU's default is too coarse to check by
        model = _checked_model(Interface(policy, space))
        # Made-up observations may all get one action, which a wrong network could give as well.
        _checked_model(Interface(policy, space, raw=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model)


def _checked_model(interface: Interface) -> bytes:
    model = convert(interface)
    check(model, interface)
    return model


def _whole_space(policy: Policy, env: EnvLike | None) -> PyTree[Space]:
    if env is not None:
        return observed_space(checked_env(policy, env, jax.random.key(0)))
    space = nest(policy._observation_keys, trained_spaces(policy).values())
    if isinstance(space, dict):
        try:
            jax.eval_shape(lambda: policy(zeros_of(space)))
        except (AttributeError, LookupError, TypeError) as error:
            cause = "its network fails on a dict, so it may need env= for its observations' class"
            raise ExportError(cause, error) from error
    return space
