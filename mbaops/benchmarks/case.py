"""What a benchmark case is, and where the cases are found."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module

from torch import Tensor

from mbaops.errors import InputError

Function = Callable[..., Tensor]
#: Runs once, and returns the output and then any gradients.
Step = Callable[[], list[Tensor]]


@dataclass
class Workload:
    """One computation, ours and stock. Both are called as ``f(*inputs)``, under the same autocast.

    Each is a function or a module. The harness moves them to the device, sets a module's mode,
    runs ``stock`` under ``use_reference()``, and in inference freezes a module given as ``ours``.
    In training it takes the gradients of the parameters and of the inputs that require one.

    Attributes:
        flops: of one forward pass, for the floor; counted on ``stock`` if not given.
        gpu_peers: further peers by name that run only on a GPU, called like ``stock``.
    """

    ours: Function
    stock: Function
    inputs: Sequence[Tensor]
    flops: float | None = None
    gpu_peers: dict[str, Function] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """A named workload, built only when it is timed.

    Attributes:
        name: ``family/detail``. ``mbaops bench family`` runs every case of a family.
        targets: the least ratio to the fastest peer on a CPU, by mode (``"forward"`` or
            ``"train"``). Only the modes listed are timed.
        demo: whether ``mbaops demo`` times it.
    """

    name: str
    build: Callable[[], Workload]
    targets: dict[str, float]
    demo: bool = False


def all_cases() -> list[Case]:
    """The ``CASES`` of every module in ``mbaops.benchmarks.cases``."""
    package = import_module("mbaops.benchmarks.cases")
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [case for module in modules for case in import_module(module.name).CASES]


def select(names: Sequence[str]) -> list[Case]:
    """The cases with these names or families, or all of them. ``demo`` names the demo's."""
    cases = all_cases()
    chosen = [] if names else cases
    for name in names:
        found = [c for c in cases if name in (c.name, c.name.split("/")[0], c.demo and "demo")]
        found = found or [c for c in cases if c.name.startswith(name)]
        if not found:
            families = ", ".join(sorted({case.name.split("/")[0] for case in cases}))
            raise InputError(f"no benchmark is named {name!r}; the families are {families}")
        chosen += [case for case in found if case not in chosen]
    return chosen
