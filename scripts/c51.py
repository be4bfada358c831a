"""Train C51: `python scripts/c51.py env=CartPole-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.C51)
