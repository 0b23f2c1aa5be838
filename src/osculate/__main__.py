"""`python -m osculate`."""

import sys

from osculate.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
