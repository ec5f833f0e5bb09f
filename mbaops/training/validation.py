"""The validation images, in the form of a data loader for Lightning."""

from collections.abc import Callable, Generator
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mbaops.data.dataset import Dataset
from mbaops.evaluation.pictures import save_comparisons
from mbaops.evaluation.scoring import Scorer
from mbaops.inference.predictor import Predictor
from mbaops.training.batches import channels_first
from mbaops.training.logs import SCORES, Row, iou_columns
from mbaops.training.module import TrainingModule

_OVERLAYS = 4


class Validation:
    """Yields each of this process's images with its labels, once it has scored it as `eval` does.

    The model is copied at the first image, by when a callback has swapped in averaged weights.
    `prepare` is called just before that. The remaining images are left out once `until()` is true.
    """

    def __init__(
        self,
        module: TrainingModule,
        dataset: Dataset,
        prepare: Callable[[], None],
        until: Callable[[], object],
    ) -> None:
        self.module, self.dataset, self.prepare, self.until = module, dataset, prepare, until
        # A copy, since averaging would round the class weights of the module's own.
        self.loss = deepcopy(module.loss)
        self.outputs: dict[str, Tensor] = {}

    def __len__(self) -> int:
        """At least 1, since Lightning would skip the hooks in a process without images."""
        trainer = self.module.trainer
        return max(1, len(self.dataset.splits["val"][trainer.global_rank :: trainer.world_size]))

    def __iter__(self) -> Generator[tuple[Tensor, Tensor], None, None]:
        model, device = self.module.model, self.module.device
        self.prepare()
        if self.module.trainer.world_size > 1:
            # Every process must score the model that is saved, running statistics included.
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)
        self._scorer = Scorer(Predictor(model, device), self.dataset, "val", self.loss.to(device))
        for image, truth, prediction in self._scorer:
            self.outputs = {"prediction": _as_batch(prediction)}
            yield _as_batch(channels_first(image)), _as_batch(channels_first(truth))
            if self.until():
                return

    def scores(self) -> Row:
        """Those of all processes, each of which must call this."""
        result = self._scorer.result()
        row = {name: getattr(result.scores, name) for name in SCORES} | {"val_loss": result.loss}
        ious = zip(iou_columns(self.dataset), result.scores.per_class_iou.tolist(), strict=False)
        return row | {name: iou for name, iou in ious if not np.isnan(iou)}

    def draw(self, path: Path) -> None:
        """The same few images each time, with their labels and the prediction."""
        if self.dataset.task != "classification":
            samples = self.dataset.splits["val"]
            fixed = samples[:: max(1, len(samples) // _OVERLAYS)][:_OVERLAYS]
            save_comparisons(self._scorer.predictor, self.dataset, fixed, path)


def _as_batch(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))[None]
