"""The method: a CUDA graph of several calls on different inputs, replayed with a cold L2."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

DEVICE = "cuda"
UNTIMED_REPLAYS = 3
TIMED_REPLAYS = 15
# Outputs in bf16 are off by a few thousandths; a wrong layout or scale is off by about 1.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Work:
    """A peer's call on each of `inputs` inputs, with a piece of the first output and PyTorch's value for it."""

    call: Callable[[int], object]
    inputs: int
    got: torch.Tensor
    wanted: torch.Tensor


@dataclass(frozen=True)
class Part:
    """One operation of a benchmark. Parts with the same `kernels` make the peer compile the same kernels."""

    kernels: str
    prepare: Callable[[], Work]

    def checked(self) -> Work:
        torch.manual_seed(0)
        work = self.prepare()
        got, wanted = work.got.float(), work.wanted.float()
        error = float((got - wanted).norm() / wanted.norm())
        if not error <= TOLERANCE:
            raise ValueError(f"{self.kernels} differs from PyTorch by {error:.3g}; the limit is {TOLERANCE}")
        return work

    def microseconds(self) -> float:
        """The median time of one call."""
        work, ballast = self.checked(), larger_than_l2()
        graph = capture(work)
        times = []
        for _ in range(UNTIMED_REPLAYS + TIMED_REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            ballast.sum()  # Leaves nothing useful or dirty in L2, and hides the host's launch time.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / work.inputs)
        return statistics.median(times[UNTIMED_REPLAYS:])


@dataclass(frozen=True)
class Case:
    """A row of the table. Its time is the sum of its parts' times."""

    benchmark: str
    peer: str
    parts: list[Part]


@cache
def larger_than_l2() -> torch.Tensor:
    return torch.ones(128 << 20, dtype=torch.float32, device=DEVICE)


def capture(work: Work) -> torch.cuda.CUDAGraph:
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    # Whatever a peer sets up on its first use of a stream must not happen during capture.
    with torch.cuda.stream(stream):
        work.call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for index in range(work.inputs):
            work.call(index)
    return graph
