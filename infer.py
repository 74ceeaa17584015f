"""The same as `trainrig infer`; `python infer.py --help` shows the usage."""

import sys

from trainrig.cli import main

if __name__ == "__main__":
    sys.exit(main(["infer", *sys.argv[1:]]))
