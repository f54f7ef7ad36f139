"""The command line of the benchmarks that read a directory of real labels."""

import argparse
import warnings
from pathlib import Path

from threadpoolctl import threadpool_limits


def run_suites(description, suites):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(suites)}; all by default")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for name in args.suites or suites:
            print(f"\n## {name}\n")
            suites[name](args.directory)
