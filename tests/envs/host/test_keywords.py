"""A constructor's keywords as the env's parameters."""

import numpy as np
import pytest

import eqxrl
from tests.python_envs import Cue


def test_parameters_are_read_from_text_as_commands_and_folders_give_them():
    def make(size, band=(0.5, np.inf), rows=("1",), limit=None, wind=0, **more):
        return Cue()

    text = {"size": "3", "band": ["0.5", "inf"], "rows": "[10,01]", "limit": "[1e-3,true]"}
    env = eqxrl.make_env(make, **text, wind="0.5", colour="red", info_keys="last")
    changed = {"size": 3, "rows": ("10", "01"), "limit": [0.001, True], "wind": 0.5}
    assert env.changes.values == changed | {"colour": "red", "info_keys": "last"}
    assert env.info_names == ("last",)


def make(Size, code: str = "", part: int | str = 1, limit=5, m=1.0, M=2.0, table=None):
    return Cue()


def test_a_parameter_takes_what_its_signature_allows():
    env = eqxrl.make_env(make, size="3", code="0700", part="torso", limit="null")
    assert env.changes.values == {"Size": 3, "code": "0700", "part": "torso", "limit": None}
    assert eqxrl.make_env(make, **env.params) == env
    assert eqxrl.make_env("gymnasium/FrozenLake-v1", map_name=None).params["map_name"] is None


def test_a_parameter_may_be_an_object_that_cannot_be_compared():
    class Frame:
        def __eq__(self, other):
            return np.ones(2, bool)

    env = eqxrl.make_env(make, size=1, table=Frame())
    assert eqxrl.make_env(env) == env != env.with_params(table=Frame())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"m": 3}, "m and M differ only in letter case"),
        ({"table.rows": 3}, "cannot be set entry by entry"),
        ({"table": "<DataFrame>"}, "label of an object"),
        ({"limit": "many"}, "must be a whole number"),
    ],
)
def test_a_parameter_that_could_be_misread_is_refused(params, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env(make, size=1, **params)
