"""python -m benchmarks [NAME ...] [--data DIR]: prints a Markdown table, and fails if any outputs disagree."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import run_one

STAGES = (
    "machine",
    "decoding",
    "encoding",
    "heads",
    "tuning",
    "whole_encoder",
    "mae",
    "dino",
    "host",
    "whole",
    "waiting",
    "best",
    "planning",
)
SLOW = ("scale", "resolution")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(STAGES + SLOW)} (default: all but the last two)")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/optos-native"), help="native Optos JPEGs")
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda"))
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}; give --data a folder of about 12 native Optos JPEGs")
    print("| Measure | Baseline | uwfmil | Ratio | Check |\n| --- | --: | --: | --: | --- |", flush=True)
    agreed = True
    for name in options.names or STAGES:
        # A process each, so that one's threads and allocator are not the next one's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            agreed &= pool.submit(run_one, name, options.data.absolute(), options.device).result()
    raise SystemExit(not agreed)


if __name__ == "__main__":
    main()
