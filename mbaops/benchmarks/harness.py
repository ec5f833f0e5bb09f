"""Measures one workload: checks the result, then times ours and the peers in turns."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mbaops.benchmarks import timing
from mbaops.benchmarks.case import Step, Workload
from mbaops.benchmarks.contenders import Setting, graphed, make_step, our_steps, peer_steps
from mbaops.benchmarks.runtimes import NOT_COUNTED


@dataclass
class Result:
    """Milliseconds by contender, and peak megabytes of our faster layout and of eager's."""

    name: str
    mode: str
    ours: dict[str, float]
    peers: dict[str, float]
    floor: float
    our_memory: float
    eager_memory: float
    target: float | None = None
    #: On a GPU, each contender's milliseconds in calls made back to back, Python included.
    wall: dict[str, float] = field(default_factory=dict)
    #: The milliseconds of those that are `NOT_COUNTED` as peers.
    beside: dict[str, float] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours, each in its better memory format."""
        return self.peers[self.fastest_peer] / min(self.ours.values())

    @property
    def wall_ratio(self) -> float:
        """`ratio` for calls made back to back. On a CPU it is the same."""
        times = self.wall or self.ours | self.peers
        return min(times[name] for name in self.peers) / min(times[name] for name in self.ours)


def _seeded(step: Step) -> list[Tensor]:
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(0)
        return [tensor.detach() for tensor in step()]


def check_results(name: str, workload: Workload, setting: Setting, ours: dict[str, Step]) -> None:
    """Refuses to time a wrong result. The tests hold the tight tolerances."""
    if isinstance(workload.stock, nn.Module) and setting.train:
        # Dropout draws differ between the paths, so modules are compared in evaluation.
        setting = Setting(False, setting.device, setting.dtype)
        ours = {"mbaops": make_step(workload.ours, workload.inputs, setting)}
    # In a half type stock can be far off itself: on a GPU it adds up some sums in that type.
    rounded = [t.to(setting.dtype) if t.is_floating_point() else t for t in workload.inputs]
    wide = replace(setting, dtype=torch.promote_types(setting.dtype, torch.float32))
    with torch.backends.cudnn.flags(enabled=False):  # which would round to TF32, and tune itself
        expected = _seeded(make_step(workload.stock, rounded, wide, stock=True))
    limit = 1e-3 if setting.dtype.itemsize > 2 and setting.device == "cpu" else 0.1
    for contender, step in ours.items():
        for actual, wanted in zip(_seeded(step), expected, strict=True):
            error = float((actual.float() - wanted.float()).norm() / wanted.float().norm())
            if not wanted.is_floating_point():
                error = float((actual != wanted).float().mean())
            if not error <= limit:
                raise AssertionError(f"{name}: {contender} is off by {error:.1e}")


def _floor(workload: Workload, setting: Setting, results: list[Tensor]) -> float:
    """The longer of moving the operands and results once, and doing the multiplications."""
    flops = workload.flops
    if flops is None:
        forward = Setting(False, setting.device, setting.dtype)
        with FlopCounterMode(display=False) as counter:
            make_step(workload.stock, workload.inputs, forward, stock=True)()
        flops = counter.get_total_flops()
    weights = workload.stock.parameters() if isinstance(workload.stock, nn.Module) else ()
    traffic = sum(tensor.nbytes for tensor in (*weights, *results))
    for tensor in workload.inputs:
        traffic += (
            tensor.numel()
            * (setting.dtype if tensor.is_floating_point() else tensor.dtype).itemsize
        )
    if setting.train:
        traffic, flops = traffic + results[0].nbytes, 3 * flops
    # A copy of about the same size meets the same level of the cache.
    bandwidth = timing.copy_bandwidth(setting.device, min(1 << traffic.bit_length() - 1, 1 << 30))
    return max(traffic / bandwidth, flops / timing.multiply_rate(setting.device, setting.dtype))


def measure(
    name: str,
    workload: Workload,
    setting: Setting,
    quick: bool = False,
    alone: Callable[[], AbstractContextManager[None]] = nullcontext,
    peers: dict[str, Step] | None = None,
) -> Result:
    """Times a workload. ``quick`` takes fewer turns, and only eager PyTorch as the peer.

    Other processes may use the machine meanwhile, except within ``alone()``. ``peers`` takes
    the place of the usual ones.
    """
    ours, peers = our_steps(workload, setting), peers or peer_steps(workload, setting, quick)
    on_gpu, eager_ours = setting.device != "cpu", list(ours)
    eager_peers = [peer for peer in peers if peer.startswith("eager")]
    with alone():  # in their first call, mbaops and cuDNN time their candidates
        for step in (*ours.values(), *map(peers.__getitem__, eager_peers)):
            step()
        if on_gpu and not (quick or setting.train):
            # The compiled peer replays a CUDA graph, as `Predictor` does with our modules.
            ours |= {f"{contender} graph": graphed(step) for contender, step in ours.items()}
        check_results(name, workload, setting, ours)
    for peer in peers.keys() - eager_peers:
        for _ in range(2 if on_gpu else 1):  # the first call compiles, and the second captures
            peers[peer]()
    with alone():
        times = timing.time_in_turns(ours | peers, setting.device, 0.3 if quick else 2.0)
        best, eager = (min(names, key=times.__getitem__) for names in (eager_ours, eager_peers))
        return Result(
            name,
            "train" if setting.train else "forward",
            ours={contender: 1e3 * times[contender] for contender in ours},
            peers={peer: 1e3 * times[peer] for peer in peers if peer not in NOT_COUNTED},
            beside={peer: 1e3 * times[peer] for peer in peers if peer in NOT_COUNTED},
            floor=1e3 * _floor(workload, setting, ours[best]()),
            our_memory=timing.peak_bytes(ours[best], setting.device) / 1e6,
            eager_memory=timing.peak_bytes(peers[eager], setting.device) / 1e6,
            wall={
                k: 1e3 * timing.back_to_back(step, setting.device)
                for k, step in (ours | peers).items()
                if on_gpu
            },
        )
