"""Train SAC: `python scripts/sac.py env=Pendulum-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.SAC)
