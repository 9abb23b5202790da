"""``python -m torchquilt``."""

import sys

from torchquilt.cli import main

if __name__ == "__main__":
    sys.exit(main())
