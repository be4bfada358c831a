"""Train TQC: `python scripts/tqc.py env=Pendulum-v1`. See `--help`."""

import eqxrl

if __name__ == "__main__":
    eqxrl.main(eqxrl.TQC)
