"""Times the installed peers on the work of our kernel benchmarks, and prints a row for each."""

import argparse
import importlib
import multiprocessing
import os
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

# PyTorch is imported only with a peer, so that its absence is reported like any other.
if TYPE_CHECKING:
    from timing import Case, Part

# Each peer's module in this folder.
PEERS = {"DeepGEMM": "deepgemm"}
# Each one holds a CUDA context and a case's inputs.
MAX_COMPILERS = 16


def installed_cases() -> list["Case"]:
    cases: list[Case] = []
    for peer, module in PEERS.items():
        try:
            cases += importlib.import_module(module).cases()
        except ModuleNotFoundError as error:
            print(f"{peer} is absent: {error}", file=sys.stderr)
        except Exception:
            print(f"{peer} does not load:\n{traceback.format_exc()}", file=sys.stderr)
    return cases


def rehearse(part: "Part") -> None:
    part.checked()


def compile_kernels(cases: list["Case"]) -> None:
    """Fills the peers' caches on disk side by side, since a kernel takes seconds to compile.

    Failures are left for the timed run to meet again and report.
    """
    parts = {part.kernels: part for case in reversed(cases) for part in case.parts}
    workers = min(MAX_COMPILERS, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for part in parts.values():
            pool.submit(rehearse, part)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression to look for in benchmarks' ids")
    pattern = parser.parse_args().filter
    cases = [case for case in installed_cases() if re.search(pattern, case.benchmark)]
    if not cases:
        sys.exit("no installed peer has such a benchmark" if pattern else "no peer is installed")

    compile_kernels(cases)
    print("benchmark\tpeer_us\tpeer", flush=True)
    status = 0
    for case in cases:
        try:
            microseconds = sum(part.microseconds() for part in case.parts)
        except Exception:
            print(f"{case.benchmark} failed on {case.peer}:\n{traceback.format_exc(limit=-3)}", file=sys.stderr)
            status = 1
        else:
            print(f"{case.benchmark}\t{microseconds:.2f}\t{case.peer}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
