"""python -m maxmoe.submit CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["submit", *sys.argv[1:]])
