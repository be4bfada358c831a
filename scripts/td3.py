"""Train TD3: `python scripts/td3.py env=Pendulum-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.TD3)
