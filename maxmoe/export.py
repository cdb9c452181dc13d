"""python -m maxmoe.export CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
