"""python -m maxmoe.serve CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
