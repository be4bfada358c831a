"""Declaring settings, converting what is given for them, and describing their values."""

from eqxrl.settings.declaring import (
    INT32_MAX,
    AbstractOptions,
    Description,
    Setting,
    declare_settings,
    defaults_of,
    make_setting,
    setting,
    settings_of,
    values_of,
    without_repeats,
)
from eqxrl.settings.describing import plain, show

__all__ = [
    "INT32_MAX",
    "AbstractOptions",
    "Description",
    "Setting",
    "declare_settings",
    "defaults_of",
    "make_setting",
    "plain",
    "setting",
    "settings_of",
    "show",
    "values_of",
    "without_repeats",
]
