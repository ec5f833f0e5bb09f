"""`python -m mbaops`, which is also how torchrun starts it."""

import sys

from mbaops.cli import main

if __name__ == "__main__":
    sys.exit(main())
