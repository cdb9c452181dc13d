"""python -m maxmoe.train_compile CONFIG [key=value ...]"""

import sys

from maxmoe.commands.cli import main

if __name__ == "__main__":
    main(["train_compile", *sys.argv[1:]])
