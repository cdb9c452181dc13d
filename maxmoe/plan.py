"""python -m maxmoe.plan CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["plan", *sys.argv[1:]])
