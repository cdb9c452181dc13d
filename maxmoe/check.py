"""python -m maxmoe.check CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["check", *sys.argv[1:]])
