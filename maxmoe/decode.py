"""python -m maxmoe.decode CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["decode", *sys.argv[1:]])
