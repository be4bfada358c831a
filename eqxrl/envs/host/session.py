"""TRANSITIONAL: goes once the importers use `autoreset`."""

from eqxrl.envs.host import autoreset as _new

play_unguarded = _new.play_unguarded
