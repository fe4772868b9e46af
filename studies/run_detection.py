"""The same command as ``bnnadv detect``; pass ``--help`` for its flags."""

import sys

from bnnadv.cli import main

if __name__ == "__main__":
    main(["detect", *sys.argv[1:]])
