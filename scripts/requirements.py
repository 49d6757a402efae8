"""Prints tokmap's requirements and those of the extras named, without building the package."""

import argparse
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def requirements(extras: list[str], lowest: bool = False) -> list[str]:
    ranges = PROJECT["dependencies"] + [each for extra in extras for each in EXTRAS[extra]]
    return [each.replace(">=", "==") for each in ranges] if lowest else ranges


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", metavar="EXTRA")
    parser.add_argument("--lowest", action="store_true", help="pin each to its lowest version")
    print(*requirements(**vars(parser.parse_args())), sep="\n")
