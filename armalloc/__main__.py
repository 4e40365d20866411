"""``python -m armalloc``."""

import sys

from armalloc.cli import main

if __name__ == "__main__":
    sys.exit(main())
