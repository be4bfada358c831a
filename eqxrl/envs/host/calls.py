"""TRANSITIONAL: goes once the importers use `callbacks`."""

from eqxrl.envs.host import callbacks as _new

Keeper, Ticket, draw_entropy = _new.OpenEnvs, _new.Handle, _new.draw_seed
close_envs, open_envs, step_envs = _new.close_envs, _new.open_envs, _new.step_envs
own_errors = _new.raising_env_errors
