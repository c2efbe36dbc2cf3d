"""The command `python -m scalekeeper.adapter NAME`, which `scalekeeper audit` runs."""

import sys

from .audit.child import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
