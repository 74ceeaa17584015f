"""The same as `trainrig train`; `python train.py --help` shows the usage."""

import sys

from trainrig.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
