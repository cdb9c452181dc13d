"""Says where `plan` ranks the layouts of published recipes.

The file is JSON: for each recipe's name, its `compile_topology`, and its `settings` as a list of key=value.
"""

import argparse
import json
import logging
import time
from pathlib import Path

from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.commands.plan import describe, planner_for
from maxmoe.planning.search import ranked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    logging.disable(logging.WARNING)  # The recipes have keys that do nothing here.
    for name, recipe in json.loads(parser.parse_args().file.read_text()).items():
        words = [*recipe["settings"], f"compile_topology={recipe['compile_topology']}"]
        config, start = config_from_arguments("base.yml", words), time.perf_counter()
        planner = planner_for(config)
        published, layouts = planner.estimate(config.mesh), list(ranked(planner))
        meshes = list(dict.fromkeys(estimate.layout.describe_axes() for estimate in layouts))
        own = published.layout.describe_axes()
        place = f"number {meshes.index(own) + 1}" if own in meshes else "not one"
        seconds = time.perf_counter() - start
        behind = published.time.seconds / layouts[0].time.seconds - 1
        print(
            f"{name}: {describe(published, config)}\n"
            f"  It is {place} of {len(meshes)} meshes, {behind:+.1%} from the first, in {seconds:.1f} s\n"
            f"  The first: {describe(layouts[0], config)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
