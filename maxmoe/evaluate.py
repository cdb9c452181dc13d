"""python -m maxmoe.evaluate CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
