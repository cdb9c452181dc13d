"""python -m maxmoe.prune CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["prune", *sys.argv[1:]])
