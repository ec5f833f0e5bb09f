"""One training step, for Lightning."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from mbaops.inference.preprocessing import normalize
from mbaops.models import Network
from mbaops.nn.cap import CAPSchedule
from mbaops.training.config import TrainConfig
from mbaops.training.losses import Loss
from mbaops.training.optimizer import build_optimizer, learning_rate
from mbaops.training.run_folder import Progress

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class TrainingModule(LightningModule):
    """What callbacks get as `pl_module`. The network is its `model`.

    The learning rate, the CAP resets and the random numbers of a step all follow from its number,
    so the weights and the optimiser's state are all that an exact resume needs.
    """

    def __init__(
        self,
        model: Network,
        loss: Loss,
        config: TrainConfig,
        steps_per_epoch: int,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.model = model.train()
        for layer in model.modules():
            if isinstance(layer, _BATCH_NORMS):
                trains = [parameter.requires_grad for parameter in layer.parameters()]
                if config.freeze_batchnorm or (trains and not any(trains)):
                    layer.eval()
        self.loss, self.config, self.steps_per_epoch = loss, config, steps_per_epoch
        self.progress = progress
        self._caps = CAPSchedule(model, config.cap_reset)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model, self.config)

    def set_learning_rate(self) -> None:
        rate = learning_rate(self.config, self.progress.step, self.steps_per_epoch)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate * group.get("scale", 1.0)

    def begin_batch(self, part: int) -> None:
        """`part` counts the batches whose gradients this step has accumulated so far."""
        step = self.progress.step
        epoch, position = divmod(step, self.steps_per_epoch)
        if position == part == 0:
            self._caps.start_epoch(epoch + 1)
        self.set_learning_rate()
        seeds = np.random.SeedSequence([self.config.seed, step, self.global_rank, part])
        seed = int(seeds.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def forward(self, images: Tensor) -> Tensor:
        """The logits for a batch's images, which are on the scale 0 to 255."""
        return self.model(normalize(images, self.model.config.preprocessing))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, target = batch
        if self.model.config.task == "classification":
            return self.loss(self(images)[..., None, None], target)
        images = normalize(images, self.model.config.preprocessing)
        return self.loss(self.model.logits(images), target)

    def validation_step(self, *_: Any) -> dict[str, Tensor]:
        """`Validation` has predicted the image as it loaded it."""
        return self.trainer.val_dataloaders.outputs  # type: ignore[union-attr]
