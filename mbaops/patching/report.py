"""What `patch` replaced, what it left alone, and why."""

from collections import defaultdict
from dataclasses import dataclass, field

_NAMES_SHOWN = 3


@dataclass
class PatchReport:
    """Both dicts are keyed by a layer's name in the model; the model itself is named ""."""

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Skipped", self.skipped)])


def _section(title: str, layers: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, description in layers.items():
        groups[description].append(name or "(the model)")
    lines = [f"{title} {len(layers)} layer{'' if len(layers) == 1 else 's'}"]
    for description, names in groups.items():
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        lines.append(f"{len(names):5}  {description}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return lines
