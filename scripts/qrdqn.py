"""Train QRDQN: `python scripts/qrdqn.py env=CartPole-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.QRDQN)
