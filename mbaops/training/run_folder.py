"""The folder of a run, which one process at a time may write to."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml
from torch import nn

from mbaops.atomic import make_folder, write_file
from mbaops.errors import InputError
from mbaops.models.folder import CONFIG_FILE, WEIGHTS_FILE, read_config, read_safetensors, save
from mbaops.models.integrity import verify_archive
from mbaops.training.config import TrainConfig

_LOCK = ".lock"
CHECKPOINT_FORMAT = 1


@dataclass
class Progress:
    """Everything besides the weights and the optimiser that a resumed run continues from.

    `losses` are those of the steps since the last row of `history`. `awaits_validation` says that
    the weights of `step` have yet to be scored.
    """

    step: int = 0
    best_step: int | None = None
    best_score: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    awaits_validation: bool = False
    has_transform: bool = False

    def has_stalled(self, metric: str, patience: int | None) -> bool:
        """Whether the last `patience` validations all failed to beat an earlier one."""
        scores = [row[metric] for row in self.history if metric in row]
        since_best = len(scores) - 1 - scores.index(max(scores)) if scores else 0
        return patience is not None and since_best >= patience

    def is_over(self, steps: int, metric: str, patience: int | None) -> bool:
        is_at_end = self.step == steps or self.has_stalled(metric, patience)
        return is_at_end and not self.awaits_validation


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
        make_folder(self.path)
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
        """The config comes first, since a folder that has it can be resumed."""
        text = yaml.safe_dump(
            asdict(config), allow_unicode=True, default_flow_style=None, width=100
        )
        write_file(self.config, text)
        write_file(self.split, json.dumps(split, indent=1))

    def read_split(self) -> dict[str, list[str]]:
        """The names of the training and validation images."""
        try:
            return {
                name: list(images) for name, images in json.loads(self.split.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.split} is missing or damaged; start a new run with --init-from {self.last}"
            ) from error

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save({"format_version": CHECKPOINT_FORMAT, **content}, buffer)
        write_file(self.checkpoint, buffer.getbuffer())

    def read_checkpoint(self) -> dict[str, Any] | None:
        """None for a run that stopped before its first one."""
        if not self.checkpoint.exists():
            if self.model.exists():
                raise InputError(
                    f"{self.checkpoint} is missing; start a new run with --init-from {self.model}"
                )
            return None
        try:
            verify_archive(self.checkpoint)
            content = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive or pickle can raise nearly anything.
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{self.checkpoint} is damaged ({reason}); "
                f"start a new run with --init-from {self.last}"
            ) from error
        version = content.get("format_version") if isinstance(content, dict) else None
        if version != CHECKPOINT_FORMAT:
            raise InputError(
                f"{self.checkpoint} has format version {version}, and this mbaops reads version "
                f"{CHECKPOINT_FORMAT}; upgrade mbaops, or use --init-from {self.last}"
            )
        return content

    def repair_models(
        self, model: nn.Module, progress: Progress, writes: bool, averages: bool
    ) -> list[str]:
        """Replaces a damaged `last` or `model` with the checkpoint's `model`, and returns notes.

        If the best model is lost, `progress` forgets it, and has the present one scored.
        `averages` says that a callback may have had other weights scored than those of `model`.
        """
        notes = []
        for folder, step in ((self.last, progress.step or None), (self.model, progress.best_step)):
            try:
                read_config(folder), read_safetensors(folder / WEIGHTS_FILE)
                continue
            except InputError as error:
                cause = error
            if step is not None:
                notes.append(f"{cause}; the model of step {progress.step} takes its place")
            if folder == self.model and step is not None and (averages or step != progress.step):
                progress.best_step, progress.best_score = None, Progress.best_score
                progress.awaits_validation = True
            if writes:
                for name in (CONFIG_FILE, WEIGHTS_FILE):
                    (folder / name).unlink(missing_ok=True)
                if step == progress.step:
                    save(model, folder)
        return notes
