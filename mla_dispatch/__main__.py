import sys

from mla_dispatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
