"""The interface that every agent implements."""

import abc
import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, Shaped

from eqxrl.annealing import ANNEAL_SETTING, checked_ends, ends_of
from eqxrl.blocks.collectives import device_count, same_on_all_devices
from eqxrl.blocks.demonstrations import Demonstrations
from eqxrl.blocks.rollout import Episodes
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.registry import make_env
from eqxrl.envs.spaces import Box, Discrete, MultiDiscrete
from eqxrl.envs.teams import num_agents_of
from eqxrl.errors import InputError, unknown_name
from eqxrl.nn.spec import Spec, build_network, check_network_settings, refuse_instance
from eqxrl.policy import Policy
from eqxrl.settings import (
    INT32_MAX,
    Description,
    Limits,
    Setting,
    always_idle,
    declare_settings,
    defaults_of,
    plain,
    refuse_idle,
    settings_of,
    show,
    values_of,
)

State = TypeVar("State")

_COUNT = Limits(at_least=1, at_most=INT32_MAX)
_SHARE = Limits(at_least=0, at_most=1)

# A field with one of these names needs only a default, in any agent.
_COMMON_SETTINGS = {
    "total_timesteps": Description(
        "Env steps to train for, rounded down to whole iterations.", Limits(above=0)
    ),
    "num_envs": Description("Number of envs that run in parallel.", _COUNT),
    "num_steps": Description(
        "Steps that each env takes per iteration: the rollout's length.", _COUNT
    ),
    "update_epochs": Description(
        "Epochs of training on each rollout.", Limits(at_least=1, at_most=10_000)
    ),
    "num_minibatches": Description(
        "Minibatches per epoch. Each minibatch gives one update.", _COUNT
    ),
    "buffer_size": Description("Capacity of the replay buffer, in transitions.", _COUNT),
    "batch_size": Description(
        "Transitions sampled for each update.", Limits(at_least=1, at_most=2**24)
    ),
    "learning_starts": Description(
        "Env steps before the first update. If unset, it shrinks in proportion when you lower "
        "total_timesteps.",
        Limits(at_least=0, at_most=INT32_MAX),
    ),
    "training_interval": Description(
        "Env steps between rounds of updates, summed over all envs.",
        Limits(at_least=1, at_most=2**20),
    ),
    "tau": Description(
        "Fraction by which a target network moves towards the trained one at each target update; "
        "1 copies it.",
        Limits(above=0, at_most=1),
    ),
    "epsilon_start": Description(
        "Probability of a random action at the start of training.", _SHARE
    ),
    "epsilon_finish": Description(
        "Probability of a random action once epsilon has finished decaying.", _SHARE
    ),
    "lr": Description("Learning rate.", Limits(above=0)),
    "anneal_lr": Description(
        "Decay the learning rate linearly over the run.", unless="lr_schedule"
    ),
    "lr_schedule": Description(
        "Learning rate schedule, which overrides anneal_lr. In Python, it may also be a function "
        "from the fraction of training done to a multiplier of lr."
    ),
    "gamma": Description("Discount factor.", _SHARE),
    "max_grad_norm": Description(
        "Clip gradients to this global norm; inf turns clipping off.",
        Limits(above=0, at_most=math.inf),
    ),
    "hidden_sizes": Description("Widths of the hidden layers.", _COUNT),
    "activation": Description("Activation function of the hidden layers."),
    "normalize_obs": Description(
        "Normalise observations by their running mean and standard deviation."
    ),
    "scale_images": Description(
        "With normalize_obs, scale images to [0, 1] by the lowest and highest values seen, "
        "instead of by mean and standard deviation.",
        needs="normalize_obs",
    ),
    "normalize_reward": Description(
        "Divide rewards by the running standard deviation of the discounted return."
    ),
    "actor_obs": Description(
        "Keys of a dict observation that the policy reads, or all; null is every key but "
        "privileged_state."
    ),
    "critic_obs": Description("Keys of a dict observation that the critic reads; null is all."),
    "frame_stack": Description(
        "How many of the latest observations a network sees.", Limits(at_least=1, at_most=1000)
    ),
    "channels_first": Description(
        "Whether images are [channel, height, width]; null infers it from their shape."
    ),
    "bootstrap_truncation": Description(
        "Bootstrap the value when a time limit ends an episode; false treats the limit as "
        "terminal, as PureJaxRL does."
    ),
    "network": Description(
        "A built-in network or, in Python, a function that builds yours: "
        "network(observation_space, action_space, *, key)."
    ),
    "optimizer": Description(
        "adam or, in Python, a function from the learning rate to an optax optimiser, such as "
        "optax.adamw or lambda lr: optax.sgd(lr, 0.9)."
    ),
}


def _as_episodes(episodes: Any) -> Episodes:
    if episodes is None:
        episodes = Episodes(*(jnp.zeros((0, 0), x) for x in (bool, jnp.float32, jnp.int32)))
    if not isinstance(episodes, Episodes):
        raise InputError(
            f"Report's episodes must be the eqxrl.blocks.Episodes that a Collector gives, not "
            f"{show(episodes)}."
        )
    if episodes.invalid is not None:
        return episodes
    return episodes._replace(invalid=jnp.zeros_like(episodes.ended, bool))


class Report(eqx.Module):
    """The episodes and metrics of one iteration, which an agent's `step` returns.

    Attributes:
        episodes: The episode ends in the rollout, shaped `[step, env]`. An agent that takes no env
            steps gives `None`.
        metrics: Losses and diagnostics. Each is averaged over its entries, and over the
            iterations of one point on the curve. NaN marks an entry as missing.
    """

    episodes: Episodes = eqx.field(converter=_as_episodes)
    metrics: Mapping[str, Shaped[ArrayLike, "..."]]


if TYPE_CHECKING:  # another metaclass would hide the fields from a type checker
    _AgentMeta = abc.ABCMeta
else:

    class _AgentMeta(type(eqx.Module)):
        def __call__(cls, *arguments: Any, **given: Any) -> Any:
            """Only here is it known which settings were left out."""
            if given.get("anneal", ...) is None and _leaves_out_anneal(cls):
                del given["anneal"]  # which sweeps and resumes pass on with every other setting
            if not cls.shortened_with_run:
                return super().__call__(*arguments, **given)
            agent = super().__call__(*arguments, **_with_schedules(cls, given))
            left_out = tuple(name for name in cls.shortened_with_run if name not in given)
            object.__setattr__(agent, "_left_out", left_out)
            return agent


class AbstractAgent(eqx.Module, Generic[State], metaclass=_AgentMeta):
    """The base class of agents: immutable settings, and the pure methods `init`, `step`, `policy`.

    `train` and `run` supply the training loop. Each field of a subclass is a setting, which is
    converted and checked by its annotation and by the range given to `eqxrl.setting`.

    - Floats are traced, so they change without recompiling and `jax.vmap` can sweep them.
    - `int`, `bool`, `str`, `Literal`, tuple-of-int and callable fields are static.
    - Any other field may hold arrays or a module, such as a learned objective. Its arrays and
      floats are traced too.

    Attributes:
        anneal: Final values, as in `{"ent_coef": 0, "env_params.g": 12}`. Each of those floats
            changes linearly over the run, from its own value to the final one.
        acts_in: The classes of action space that the agent supports. For mixed actions, include
            `dict` and `tuple`.
        trains_teams: Whether the agent can train on an env with `num_agents`.
        usual_env: The env that the command uses if none is named. `None` means CartPole-v1 if the
            agent supports discrete actions, and otherwise Pendulum-v1.
        shortened_with_run: Settings that count env steps. One that is not given shrinks in
            proportion when `total_timesteps` is below its default. The agent stores the result,
            so `dataclasses.replace` keeps it.
    """

    acts_in: ClassVar[tuple[type, ...]] = (Discrete, MultiDiscrete, Box)
    trains_teams: ClassVar[bool] = False
    usual_env: ClassVar[str | None] = None
    shortened_with_run: ClassVar[tuple[str, ...]] = ()
    _left_out: ClassVar[tuple[str, ...]] = ()  # of those, by the call that made this agent
    _learned_fields: ClassVar[tuple[str, ...]] = ()  # of the state, beside networks and moments

    env: AbstractEnv = eqx.field(converter=make_env)
    anneal: Mapping[str, Any] | None = eqx.field(
        converter=ANNEAL_SETTING, default=None, kw_only=True
    )
    total_timesteps: eqx.AbstractVar[int]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls, lambda name: _COMMON_SETTINGS.get(name, Description()), kw_only=True)

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if "env_params" in settings and "env_params" not in names:
            raise InputError("In Python, env parameters go to the env: make_env(name, **params).")
        for name in settings:
            if name not in names:
                raise unknown_name("setting", name, names)
        refuse_instance(settings.get("network"))  # before Equinox warns of arrays in a static field
        return super().__new__(cls)

    def __repr__(self) -> str:
        """The env, and the settings that are not at their defaults."""
        given = [repr(self.env)]
        for name, setting in settings_of(self).items():
            value = getattr(self, name)
            if isinstance(value, Tracer) or not _is_default(value, setting):
                given.append(f"{name}={show(value) if callable(value) else repr(plain(value))}")
        return f"{type(self).__name__}({', '.join(given)})"

    def __hash__(self) -> int:
        """Equinox would hash each field, and `anneal` is a dict."""
        leaves, structure = jax.tree.flatten(self)
        return hash((structure, *leaves))

    def __check_init__(self) -> None:
        if (size := num_agents_of(self.env)) and not self.trains_teams:
            raise InputError(
                f"env={self.env.name}: it has num_agents={size}, and {type(self).__name__} trains "
                "a single agent. PPO and PQN train teams."
            )
        if not isinstance(space := self.env.action_space, self.acts_in):
            able = [x.__name__ for x in built_in_agents() if isinstance(space, x.acts_in)]
            raise InputError(
                f"env={self.env.name}: its actions are {type(space).__name__}, and "
                f"{type(self).__name__} needs {' or '.join(x.__name__ for x in self.acts_in)}. "
                f"These can act there: {', '.join(sorted(able))}."
            )
        if self.steps_per_iteration < 1:
            raise InputError(
                f"{type(self).__name__}.steps_per_iteration must be at least 1. An agent that "
                "takes no env steps counts its updates there, and gives Report(None, metrics)."
            )
        if self.steps_per_iteration > INT32_MAX:  # they are indexed in 32 bits
            raise InputError(
                f"One iteration would take {self.steps_per_iteration:,} env steps, and may take at "
                f"most {INT32_MAX:,}. Lower num_envs or num_steps."
            )
        if not 1 <= self.iterations <= INT32_MAX:
            raise InputError(
                f"total_timesteps={self.total_timesteps}: must cover at least one iteration of "
                f"{self.steps_per_iteration} steps, and at most {INT32_MAX} iterations."
            )
        check_network_settings(self, self.network_spec)
        for value in vars(self).values():
            if isinstance(value, Demonstrations):
                value.check(self.env)
        refuse_idle(self, but=["anneal_lr"] if _anneal_lr_agrees(self) else [])
        if ends_of(self):
            object.__setattr__(self, "anneal", checked_ends(self))

    @property
    @abc.abstractmethod
    def steps_per_iteration(self) -> int:
        """Env steps per call of `step`, summed over envs. An offline agent counts its updates."""

    @property
    def iterations(self) -> int:
        """How often `step` is called. On several devices, each takes a share of the env steps."""
        devices = device_count() if hasattr(self, "num_envs") else 1
        return self.total_timesteps // (self.steps_per_iteration * devices)

    @property
    def network_spec(self) -> Spec | None:
        """What `init_network` builds, in an agent that has the setting `network`."""
        return None

    @property
    def implied_settings(self) -> dict[str, Any]:
        """The values that settings left as `None` resolve to, which the run folder records.

        The fields themselves stay `None`, so that each env of a sweep resolves them again.
        """
        spec = self.network_spec
        return {} if spec is None else spec.resolve(self)

    def init_network(self, key: PRNGKeyArray) -> Any:
        """The default network of `network_spec`, or the one from the factory in `network`."""
        if (spec := self.network_spec) is None:
            raise InputError(
                f"{type(self).__name__} needs a network_spec, or its own init_network."
            )
        settings, key = {**spec.options, **self.implied_settings}, same_on_all_devices(key)
        return build_network(self.network, spec.network_class, self.env, key, **settings)  # pyright: ignore[reportAttributeAccessIssue]

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> State:
        """The state before training: a pytree of arrays.

        A leaf that starts as an integer is cast to a float if `step` returns a float there.
        """

    @abc.abstractmethod
    def step(
        self, state: State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Report]:
        """Act and learn for one iteration.

        Derive schedules from `iteration`, which is never batched. A counter kept in the state
        gains a seed axis under `vmap`, and a `lax.cond` on it then runs both branches.
        """

    @abc.abstractmethod
    def policy(self, state: State) -> Policy:
        """What has been learned, ready to act, evaluate and save."""

    def warnings_for(self, metrics: Mapping[str, Any]) -> list[str]:
        """Warnings to log after training, given its curves. Override this to add your own."""
        return []


def _anneal_lr_agrees(agent: AbstractAgent) -> bool:
    """Whether `anneal_lr` only repeats what `lr_schedule` says."""
    schedule = getattr(agent, "lr_schedule", None)
    return getattr(agent, "anneal_lr", None) == (schedule != "constant")


def schedules_for(
    agent_class: type[AbstractAgent], given: Mapping[str, Any], recipe: Mapping[str, Any] = {}
) -> dict[str, int]:
    """The recipe's or the defaults' schedules that are not `given`, fitted to the run's length."""
    names = [name for name in agent_class.shortened_with_run if name not in given]
    if not names:
        return {}
    usual = {**defaults_of(agent_class), **recipe}
    length = given.get("total_timesteps", usual["total_timesteps"])
    share = min(settings_of(agent_class)["total_timesteps"](length) / usual["total_timesteps"], 1)
    return {name: round(float(usual[name]) * share) for name in names}


def _with_schedules(agent_class: type[AbstractAgent], given: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with a fitted value for each schedule that is left out and has an effect."""
    length = {name: given[name] for name in ("total_timesteps",) if name in given}
    idle, arguments = always_idle(agent_class, [given]), dict(given)
    for name, fitted in schedules_for(agent_class, length).items():
        if name in idle:
            if isinstance(given.get(name), np.number | int) and given[name] == fitted:
                del arguments[name]  # `dataclasses.replace` has passed on a fitted value
        elif name not in given and _takes_by_default(agent_class, name):
            arguments[name] = fitted
    return arguments


def _leaves_out_anneal(agent_class: type[AbstractAgent]) -> bool:
    """An `__init__` of a user's need not take a setting that the user never declared."""
    takes_it = "anneal" in inspect.signature(agent_class.__init__).parameters
    return not takes_it and getattr(agent_class, "anneal", ...) is None


def _takes_by_default(agent_class: type[AbstractAgent], name: str) -> bool:
    """A subclass with its own `__init__` may lack the argument, or have another default."""
    parameter = inspect.signature(agent_class.__init__).parameters.get(name)
    return parameter is not None and parameter.default == settings_of(agent_class)[name].default


def _is_default(value: Any, setting: Setting) -> bool:
    """In every run, if the agent is a batch."""
    if setting.default is dataclasses.MISSING:
        return False
    default = setting(setting.default)
    return bool(np.all(value == default)) if eqx.is_array(value) else plain(value) == plain(default)


def agent_name(agent_class: type[AbstractAgent]) -> str:
    """What the command line and run folders call an agent."""
    return agent_class.__name__.lower()


def is_built_in(agent_class: type[AbstractAgent]) -> bool:
    """An edited copy of an agent may have its name, and is another algorithm."""
    return agent_class.__module__.startswith("eqxrl.")


def built_in_agents(base: type[AbstractAgent] = AbstractAgent) -> Iterator[type[AbstractAgent]]:
    for each in filter(is_built_in, base.__subclasses__()):
        if not inspect.isabstract(each):
            yield each
        yield from built_in_agents(each)


def describe_agent(agent: AbstractAgent, *, implied: bool = True) -> dict[str, Any]:
    """The env and every setting, as plain data."""
    settings = values_of(agent) | (plain(agent.implied_settings) if implied else {})
    return {"env": agent.env._recorded_name, "env_params": plain(agent.env.params), **settings}
