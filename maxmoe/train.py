"""python -m maxmoe.train CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
