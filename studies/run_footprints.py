"""The same command as ``bnnadv footprints``; pass ``--help`` for its flags."""

import sys

from bnnadv.cli import main

if __name__ == "__main__":
    main(["footprints", *sys.argv[1:]])
