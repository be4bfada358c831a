"""A program written against a release keeps working, so no line may leave `public_surface.txt`."""

import dataclasses
import functools
import inspect
from pathlib import Path

import eqxrl
from eqxrl import blocks
from eqxrl.cli.configure import known_settings
from eqxrl.cli.main import AGENTS, COMMANDS
from eqxrl.cli.training import CHANGEABLE
from eqxrl.settings import settings_of

PINNED = Path(__file__).with_name("public_surface.txt")
OPERATORS = ("__call__", "__getitem__", "__iter__", "__len__")
# Wherever they are defined.
AGENT_METHODS = {"init", "step", "policy", "steps_per_iteration", "implied_settings"}
ONLY_RETURNED = (
    *(eqxrl.TrainResult, eqxrl.Runs, eqxrl.Run, eqxrl.Chunk, eqxrl.Comparison),
    *(blocks.Collector, blocks.EnvBatch, blocks.Learner, blocks.RewardNormalizer),
    *(blocks.Replay, blocks.FrameReplay, blocks.PrioritizedReplay),
)


def arguments(name, function):
    """A line for each argument, so that adding an optional one changes no line."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}:"
        if each.name != "self":
            yield f"{name}({position}{each.name}{'' if each.default is each.empty else '='})"


def members(name, cls):
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "_fields", ())
    yield from (f"{name}.{x}" for x in [*fields, *inspect.get_annotations(cls)] if x[0] != "_")
    inherited = {} if inspect.isabstract(cls) else dict.fromkeys(AGENT_METHODS & set(dir(cls)))
    for base in set(cls.__mro__) & set(AGENTS):
        inherited |= vars(base)
    for attribute in inherited | vars(cls):
        value = inspect.getattr_static(cls, attribute)
        is_callable = isinstance(value, staticmethod) or hasattr(value, "__wrapped__")
        if attribute[0] == "_" and attribute not in OPERATORS:
            continue
        if isinstance(value, property | functools.cached_property):
            yield f"{name}.{attribute}"
        elif is_callable or inspect.isfunction(getattr(cls, attribute)):
            yield f"{name}.{attribute}"
            yield from arguments(f"{name}.{attribute}", getattr(cls, attribute))


def surface():
    for module in (eqxrl, eqxrl.blocks, eqxrl.nn, eqxrl.stats):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
                if not issubclass(value, (eqxrl.AbstractAgent, Exception, tuple, *ONLY_RETURNED)):
                    yield from arguments(name, value.__init__)
            elif inspect.isroutine(value):
                yield from arguments(name, value)
    shared = set.intersection(*(set(known_settings(x)) - set(settings_of(x)) for x in AGENTS))
    yield from (f"eqxrl AGENT {key}=" for key in shared)
    yield from (f"eqxrl resume {key}=" for key in CHANGEABLE)
    for command, (_, _, options, _) in COMMANDS.items():
        yield f"eqxrl {command}"
        yield from (f"eqxrl {command} {key}=" for key in (settings_of(options) if options else ()))


def test_the_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    now_optional = {line.replace("=)", ")") for line in found}
    assert pinned - found - now_optional == set(), "programs may use these"
    assert found - pinned == set(), f"add these to {PINNED.name}"


def test_the_api_page_has_every_name():
    page = (PINNED.parents[1] / "docs/api.md").read_text().splitlines()
    assert {x.removeprefix("::: eqxrl.") for x in page if x.startswith(":::")} == {*eqxrl.__all__}
