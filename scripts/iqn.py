"""Train IQN: `python scripts/iqn.py env=CartPole-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.IQN)
