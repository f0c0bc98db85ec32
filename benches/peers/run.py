"""Times Lockstream's Python package and the installed peers on the same tensors, and prints a row for each case."""

import argparse
import importlib
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import benchmarks
from benchmarks import Case
from timing import Call, graph_microseconds, host_microseconds
from workloads import Work

OURS = "Lockstream"
# Each library's module in this folder.
LIBRARIES = {OURS: "ours", "DeepGEMM": "deepgemm", "FlashMLA": "flashmla"}
COLUMNS = "benchmark peer_us peer lockstream_us peer_over_ours host_us host_allocating_us ours_over_rust".split()
# Each one holds a CUDA context and the pools, some 14 GB.
MAX_COMPILERS = 4
# Outputs in bf16 are off by a few thousandths; a wrong layout or scale is off by about 1.
TOLERANCE = 0.02


def installed_libraries() -> list[str]:
    installed = []
    for library, module in LIBRARIES.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            print(f"{library} is absent: {error}", file=sys.stderr)
        except Exception:
            print(f"{library} does not load:\n{traceback.format_exc()}", file=sys.stderr)
        else:
            installed.append(library)
    return installed


def binder(library: str, case: Case) -> Callable[..., Call] | None:
    """What turns one call's inputs into the call, if the library has this op."""
    return getattr(importlib.import_module(LIBRARIES[library]), case.op, None)


def make(part: Callable[[], Work], device: str) -> Work:
    torch.manual_seed(0)
    with torch.device(device):
        return part()


def checked_calls(bind: Callable[..., Call], work: Work) -> list[Call]:
    calls = [bind(**inputs) for inputs in work.inputs]
    # Libraries share it, so one must not pass on what another wrote.
    if "out" in work.inputs[0]:
        work.inputs[0]["out"].fill_(torch.nan)
    got, wanted = work.piece(calls[0]()).float(), work.wanted.float()
    error = float((got - wanted).norm() / wanted.norm())
    if not error <= TOLERANCE:
        raise ValueError(f"the result differs from PyTorch's by {error:.3g}; the limit is {TOLERANCE}")
    return calls


def rehearse(library: str, case: Case, part: Callable[[], Work]) -> None:
    if bind := binder(library, case):
        checked_calls(bind, make(part, "cuda"))


def compile_kernels(libraries: list[str], chosen: list[Case]) -> None:
    """Fills the libraries' caches on disk side by side, since a kernel takes seconds to compile.

    Failures are left for the timed run to meet again and report.
    """
    workers = min(MAX_COMPILERS, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for case in chosen:
            for part in case.parts:
                for library in libraries:
                    pool.submit(rehearse, library, case, part)


def eager_forms(call: Call) -> list[Call]:
    """Our call with its outputs and its workspace given, and with those from PyTorch's allocator."""
    given = importlib.import_module(LIBRARIES[OURS]).allocating_nothing(call)
    given()
    return [given, call]


def measure(libraries: list[str], case: Case, device: str) -> tuple[dict[str, float], list[float]]:
    """The time of each library that passed, and the longest that each form of our eager call held the host."""
    binders = {library: bind for library in libraries if (bind := binder(library, case))}
    times, host = dict.fromkeys(binders, 0.0), [0.0, 0.0]
    for part in case.parts:
        work = make(part, device)
        for library in list(times):
            try:
                calls = checked_calls(binders[library], work)
                eager = eager_forms(calls[0]) if library == OURS else []
                if device == "cuda":
                    times[library] += graph_microseconds(calls)
                    for form, call in enumerate(eager):
                        host[form] = max(host[form], host_microseconds(call))
            except Exception:
                print(f"{case.benchmark} failed on {library}:\n{traceback.format_exc(limit=-3)}", file=sys.stderr)
                del times[library]
    return times, host


def row(case: Case, times: dict[str, float], host: list[float], rust: dict[str, float]) -> str:
    ours = times.get(OURS)
    peer = min(times.keys() - {OURS}, key=times.__getitem__, default="")
    theirs, in_rust = times.get(peer), rust.get(case.in_rust)
    figures = [theirs, ours, ours and theirs and theirs / ours, *host, ours and in_rust and ours / in_rust]
    cells = [f"{figure:.2f}" if figure else "" for figure in figures]
    return "\t".join([case.benchmark, cells[0], ", ".join(filter(None, [peer, case.variant])), *cells[1:]])


def rust_times(table: Path | None) -> dict[str, float]:
    rows = re.findall(r"^(\S+/\S+)\t([\d.]+)\t", table.read_text() if table else "", re.MULTILINE)
    return {benchmark: float(microseconds) for benchmark, microseconds in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression to look for in benchmarks' ids")
    parser.add_argument("--rust", type=Path, help="the output of `cargo bench --bench kernels`, to compare with")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks tiny cases, untimed")
    options = parser.parse_args()
    libraries, rust = installed_libraries(), rust_times(options.rust)
    every_case = benchmarks.flash() if options.device == "cuda" else benchmarks.tiny()
    matching = [case for case in every_case if re.search(options.filter, case.benchmark)]
    chosen = [case for case in matching if any(binder(library, case) for library in libraries)]
    if not chosen:
        sys.exit("no installed library has such a benchmark")
    if options.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU")
        compile_kernels(libraries, chosen)

    print("\t".join(COLUMNS), flush=True)
    status = 0
    for case in chosen:
        times, host = measure(libraries, case, options.device)
        status |= any(binder(library, case) and library not in times for library in libraries)
        if times:
            print(row(case, times, host, rust), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
