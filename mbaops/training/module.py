"""One training step, for Lightning."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from mbaops.inference.preprocessing import normalize
from mbaops.models import config_of
from mbaops.nn.cap import CAPSchedule
from mbaops.training.config import TrainConfig
from mbaops.training.losses import Loss
from mbaops.training.optimizer import build_optimizer, learning_rate
from mbaops.training.run_folder import Progress


class TrainingModule(LightningModule):
    """Lightning sees the remaining steps as one epoch.

    The learning rate, the CAP resets and the random numbers of a step all follow from its number,
    so the weights and the optimiser's state are all that an exact resume needs.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        config: TrainConfig,
        steps_per_epoch: int,
        progress: Progress,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.model: Any = model.train()
        for layer in model.modules() if config.freeze_batchnorm else ():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.eval()
        self.loss, self.config, self.steps_per_epoch = loss, config, steps_per_epoch
        self.progress = progress
        self.callbacks: list[Callback] = []
        self._checkpoint = checkpoint
        self._model_config = config_of(model)
        self._caps = CAPSchedule(model, config.cap_reset)

    def configure_callbacks(self) -> list[Callback]:
        return self.callbacks

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.model, self.config)
        if self._checkpoint:
            optimizer.load_state_dict(self._checkpoint["optimizer"])
            if self._checkpoint["precision"]:
                self.trainer.precision_plugin.load_state_dict(self._checkpoint["precision"])
            self._checkpoint = None
        return optimizer

    def checkpoint(self, is_untrained: bool = False) -> dict[str, Any]:
        """The state between two steps. With `is_untrained`, Lightning need not have started."""
        if is_untrained:
            optimizer, precision = build_optimizer(self.model, self.config), {}
        else:
            optimizer = self.trainer.optimizers[0]
            precision = self.trainer.precision_plugin.state_dict()
        return {
            "config": self._model_config.to_json(),
            "weights": self.model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "precision": precision,
            "progress": vars(self.progress),
        }

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        step = self.progress.step
        epoch, position = divmod(step, self.steps_per_epoch)
        if position == 0:
            self._caps.start_epoch(epoch + 1)
        rate = learning_rate(self.config, step, self.steps_per_epoch)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate * group["scale"]
        (seed,) = np.random.SeedSequence([self.config.seed, step, self.global_rank]).generate_state(
            1
        )
        torch.default_generator.manual_seed(int(seed))
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(int(seed))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, target = batch
        images = normalize(images, self._model_config.preprocessing)
        if self._model_config.task == "classification":
            return self.loss(self.model(images)[..., None, None], target)
        return self.loss(self.model.logits(images), target)
