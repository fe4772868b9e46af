"""The same command as ``bnnadv hybcnn``; pass ``--help`` for its flags."""

import sys

from bnnadv.cli import main

if __name__ == "__main__":
    main(["hybcnn", *sys.argv[1:]])
