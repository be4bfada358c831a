"""Check what a user's own network gives, and say what is wrong before anything is trained."""

from collections.abc import Callable
from typing import Any

import distrax
import equinox as eqx
import jax
from jaxtyping import PyTree

from eqxrl.blocks.actions import parts_of
from eqxrl.blocks.apply import AbstractRecurrent, initial_memory, ready_to_act, takes_key
from eqxrl.envs.spaces import (
    Box,
    Discrete,
    Space,
    describe_space,
    logits_shape,
    spaces_by_path,
    zeros_of,
)
from eqxrl.errors import InputError
from eqxrl.nn.base import Task
from eqxrl.settings import show
from eqxrl.trees import leaves_by_path, shape_mismatch


def check_actor_critic(network: Any, task: Task) -> None:
    """Refuse a network that does not give a distribution over the task's actions and a value."""
    remember = type(network).after_action if isinstance(network, AbstractRecurrent) else None
    if remember not in (None, AbstractRecurrent.after_action):
        raise InputError("The network reads its last action, and only PQN trains those.")

    def check() -> None:
        match _output(network, task):
            case (distrax.Distribution() as distribution, jax.Array() as value) if value.size == 1:
                pass
            case _:
                raise InputError(
                    "The network must return (distrax distribution, scalar value), and after "
                    "those its memory if it has an initial_memory method. distrax.Joint makes one "
                    "distribution of a dict or tuple of them."
                )
        if isinstance(task.action_space, Space):
            _check_distribution(distribution, task)
        else:
            _check_joint(distribution, task)

    jax.eval_shape(check)


def check_q_network(
    network: Any, task: Task, *, implicit: bool = False, recurrent: bool = False
) -> None:
    """Refuse a network that does not give one value, or so many `outputs`, for each action."""
    outputs = task.settings.get("outputs")
    if initial_memory(network) is not None and not recurrent:
        raise InputError("The network is recurrent, and only PPO and PQN train those.")
    output = eqx.filter_eval_shape(lambda: _output(network, task))
    if implicit:
        if not (takes_key(network) and isinstance(output, tuple) and len(output) == 2):
            raise InputError("The network must take key=, and return (quantiles, fractions).")
        output, _ = output
    space, shape = task.action_space, getattr(output, "shape", show(type(output)))
    each = (outputs,) if outputs else ()
    if not isinstance(space, Discrete) or shape != (space.n, *each):
        wanted = f"a row of {outputs} numbers" if outputs else "a Q-value"
        raise InputError(f"The network must return {wanted} per action of {space}, not {shape}.")


def check_actor_and_critic(network: Any, task: Task) -> None:
    """Refuse a network that lacks the actor or the critic that SAC, TD3 or their kin need."""
    outputs, gaussian = task.settings.get("outputs"), task.settings.get("gaussian", False)
    if not all(isinstance(getattr(network, x, None), eqx.Module) for x in ("actor", "critic")):
        raise InputError("The network must have two fields, actor and critic, each an eqx.Module.")

    def check_discrete() -> None:
        check_q_network(network.critic, task._replace(settings={}))
        output = _output(network.actor, task)
        if not isinstance(output, distrax.Categorical):
            raise InputError("For discrete actions, the network's actor must return a Categorical.")
        _check_logits(output, task)

    def check() -> None:
        obs, action = zeros_of((task.observation_space, task.action_space))
        output, value = _callable(network.actor)(obs), _callable(network.critic)(obs, action)
        if not isinstance(value, jax.Array) or value.size != (outputs or 1):
            wanted = f"{outputs} quantiles" if outputs else "one value"
            raise InputError(f"The network's critic(obs, action) must return {wanted}.")
        if gaussian and not isinstance(output, distrax.Distribution):
            raise InputError("The network's actor must return a distribution, before any tanh.")
        if gaussian:
            _check_shapes(output, task)
            try:
                output.mode()
            except NotImplementedError:
                raise InputError(
                    "The actor's distribution must have a mode, and no tanh: SAC applies that."
                ) from None
        elif getattr(output, "shape", None) != action.shape:
            raise InputError(
                f"The network's actor must return an action in [-1, 1] of shape {action.shape}."
            )

    jax.eval_shape(check_discrete if isinstance(task.action_space, Discrete) else check)


def _check_joint(joint: distrax.Distribution, task: Task) -> None:
    def structure(tree: PyTree) -> Any:
        return jax.tree.structure(tree, lambda node: isinstance(node, Space | distrax.Distribution))

    space = task.action_space
    if not isinstance(joint, distrax.Joint) or structure(joint.distributions) != structure(space):
        raise InputError(
            "The network's distribution must be a distrax.Joint with the structure of the actions "
            f"of {task.name}, {describe_space(space, bounds=False)}."
        )
    for (path, part), each in zip(spaces_by_path(space).items(), parts_of(joint), strict=True):
        _check_distribution(each, task._replace(name=f"{task.name}[{path}]", action_space=part))


def _check_distribution(distribution: distrax.Distribution, task: Task) -> None:
    space = task.action_space
    _check_shapes(distribution, task)
    base = getattr(distribution, "distribution", distribution)
    if isinstance(base, distrax.Categorical):
        _check_logits(base, task)
    if isinstance(base, distrax.Beta):
        raise InputError(
            "Continuous actions are offsets from the box's midpoint, and a Beta has no "
            "negative ones. Use a distribution centred on 0."
        )
    try:
        distribution.entropy()
        mode = jax.numpy.asarray(distribution.mode())
    except NotImplementedError:
        raise InputError(
            f"The network's {type(distribution).__name__} must have an entropy and a mode."
        ) from None
    if mode.dtype.kind == "f" and not isinstance(space, Box):
        raise InputError(f"The network's distribution is continuous; {task.name} is discrete.")


def _check_logits(distribution: distrax.Categorical, task: Task) -> None:
    space = task.action_space
    needed = "a continuous distribution" if isinstance(space, Box) else logits_shape(space)
    if distribution.logits.shape != needed:
        raise InputError(
            f"The network gives logits of shape {distribution.logits.shape}, but the actions of "
            f"{task.name} need {needed}."
        )


def _callable(network: Any) -> Callable[..., Any]:
    return ready_to_act(network, jax.random.key(0))


def _output(network: Any, task: Task) -> Any:
    """What the network gives for an observation, without its memory."""
    obs, memory = zeros_of(task.observation_space), initial_memory(network)
    if memory is None:
        return _callable(network)(obs)
    match _callable(network)(obs, memory):
        case (*outputs, next_memory) if outputs:
            if mismatch := shape_mismatch(leaves_by_path(next_memory), leaves_by_path(memory)):
                raise InputError(f"The network's memory must keep its shape, but {mismatch}.")
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return None


def _check_shapes(distribution: distrax.Distribution, task: Task) -> None:
    shapes = (tuple(distribution.batch_shape), tuple(distribution.event_shape))
    if shapes != ((), task.action_space.shape):
        raise InputError(
            f"The network's distribution has batch and event shapes {shapes}, but the actions "
            f"of {task.name} need {((), task.action_space.shape)}. distrax.Independent joins a "
            "batch."
        )
