"""The folder of a run, which one process at a time may write to."""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from mbaops.atomic import atomic_write
from mbaops.errors import InputError
from mbaops.training.config import TrainConfig

_LOCK = ".lock"
CHECKPOINT_FORMAT = 1


@dataclass
class Progress:
    """Everything besides the weights and the optimiser that a resumed run continues from."""

    step: int = 0
    best_step: int | None = None
    best_score: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)


class RunFolder:
    """`model` is the best model so far and `last` the newest; `checkpoint` is for resuming."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.split = path / "split.json"
        self.checkpoint = path / "checkpoint.pt"
        self.model = path / "model"
        self.last = path / "last"

    def require_unused(self) -> None:
        if self.config.is_file():
            raise InputError(
                f"{self.path} holds an earlier run; continue it with "
                f"`mbaops train --resume {self.path}`, or choose another --out"
            )
        if self.path.is_file() or any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise InputError(f"{self.path} is not an empty folder; choose another --out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a killed run leaves none."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"{self.path} is in use by a run that is still going") from error
        with lock:
            yield

    def remove_drafts(self) -> None:
        """Files that a killed run was writing."""
        for draft in self.path.rglob(".partial-*"):
            draft.unlink()

    def write_settings(self, config: TrainConfig, split: dict[str, list[str]]) -> None:
        with atomic_write(self.split) as draft:
            draft.write_text(json.dumps(split, indent=1))
        text = yaml.safe_dump(
            asdict(config), allow_unicode=True, default_flow_style=None, width=100
        )
        with atomic_write(self.config) as draft:
            draft.write_text(text, encoding="utf-8")

    def require_same_split(self, split: dict[str, list[str]]) -> None:
        if not self.split.is_file() or self.split.read_text() != json.dumps(split, indent=1):
            raise InputError(
                f"the data set's images are no longer those in {self.split}; restore them, or "
                f"start a new run with --init-from {self.last}"
            )

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save({"format_version": CHECKPOINT_FORMAT, **content}, buffer)
        with atomic_write(self.checkpoint) as draft:
            draft.write_bytes(buffer.getbuffer())

    def read_checkpoint(self) -> dict[str, Any] | None:
        """None for a run that stopped before its first one."""
        if not self.checkpoint.exists():
            if self.model.exists():
                raise InputError(
                    f"{self.checkpoint} is missing; start a new run with --init-from {self.model}"
                )
            return None
        try:
            content = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{self.checkpoint} is damaged; start a new run with --init-from {self.last}"
            ) from error
        version = content.get("format_version") if isinstance(content, dict) else None
        if version != CHECKPOINT_FORMAT:
            raise InputError(
                f"{self.checkpoint} has format version {version}, and this mbaops reads version "
                f"{CHECKPOINT_FORMAT}; upgrade mbaops, or use --init-from {self.last}"
            )
        return content
