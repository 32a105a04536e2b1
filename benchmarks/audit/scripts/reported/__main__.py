"""Publicly reported training faults, rebuilt: `python reported NAME [clean]` runs one."""

import argparse

import of_data
import of_loops
import of_losses
import of_updates

CASES = {
    name: case
    for module in (of_data, of_loops, of_losses, of_updates)
    for name, case in vars(module).items()
    if getattr(case, "__module__", None) == module.__name__
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CASES, metavar="NAME")
    parser.add_argument("clean", nargs="?", choices=["clean"], help="run the right twin")
    arguments = parser.parse_args()
    CASES[arguments.name](arguments.clean is not None)
