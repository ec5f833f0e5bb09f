"""An exported ONNX file: what its metadata holds, and running it in ONNX Runtime."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mbaops.data.resizing import resize
from mbaops.errors import InputError, readable
from mbaops.extras import import_without_telemetry, require
from mbaops.inference.decision import id_type
from mbaops.inference.preprocessing import to_stored
from mbaops.models import ModelConfig, Preprocessing


def is_onnx_file(model: object) -> bool:
    is_path = isinstance(model, str | os.PathLike)
    return is_path and str(model).lower().endswith(".onnx") and not Path(str(model)).is_dir()


def metadata_of(config: ModelConfig, threshold: float | None) -> dict[str, str]:
    """What a program needs to read the outputs, and what `OnnxPredictor` needs to read data."""
    return {
        "architecture": config.architecture,
        "task": config.task,
        "class_names": json.dumps(list(map(readable, config.class_names)), ensure_ascii=False),
        "palette": json.dumps(config.palette),
        "ignore_index": json.dumps(config.ignore_index),
        "value_range": json.dumps(config.preprocessing.value_range),
        "threshold": json.dumps(threshold),
        "preprocessing": json.dumps(asdict(config.preprocessing)),
        "data": json.dumps(config.data_record),
    }


def open_session(content: bytes) -> Any:
    """A quiet session on the CPU, with as many threads as torch has."""
    require("export", "onnxruntime")
    onnxruntime = import_without_telemetry("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise keep the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class OnnxPredictor:
    """Stands in for a `Predictor` in scoring. `size` is the input's, if that is fixed."""

    device = torch.device("cpu")

    def __init__(self, content: bytes) -> None:
        self.session = open_session(content)
        self.config = _config_in(self.session)
        (image,) = self.session.get_inputs()
        sides = tuple(image.shape[1:3])
        self.size: Any = sides if all(isinstance(side, int) for side in sides) else None
        self._takes_bytes = image.type == "tensor(uint8)"

    @classmethod
    def open(cls, path: Any) -> "OnnxPredictor":
        try:
            return cls(Path(path).expanduser().read_bytes())
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no type.
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise InputError(f"cannot open {path}: {reason}") from error

    def input_for(self, pixels: np.ndarray) -> np.ndarray:
        """A batch of one image for the file, from pixels as `read_pixels` gives them."""
        images = torch.tensor(pixels).permute(2, 0, 1)[None]
        if self.size not in (None, pixels.shape[:2]):
            images = resize(images, self.size)
        if not self._takes_bytes:
            images = to_stored(images.float(), self.config.preprocessing)
        elif images.is_floating_point():
            images = images.round().to(torch.uint8)
        return images.permute(0, 2, 3, 1).contiguous().numpy()

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        """The logits, and the masks or a classifier's probabilities."""
        try:
            return self.session.run(None, {"image": images})
        except Exception as error:  # ONNX Runtime's errors share no type.
            reason = str(error).partition("\n")[0]
            raise InputError(f"the file fails on images of {images.shape}: {reason}") from error

    def predict_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """As `Predictor.predict_pixels`. A mask of a fixed size is resized to the image's."""
        prediction = self.run(self.input_for(pixels))[1][0]
        if self.config.task == "classification":
            return prediction
        for axis, side in zip((-2, -1), pixels.shape[:2], strict=True):
            if (own := prediction.shape[axis]) != side:
                prediction = prediction.take((2 * np.arange(side) + 1) * own // (2 * side), axis)
        return prediction if prediction.dtype == bool else prediction.astype(id_type(self.config))


def _config_in(session: Any) -> ModelConfig:
    facts = session.get_modelmeta().custom_metadata_map
    if not {"architecture", "task", "class_names", "palette", "ignore_index"} <= facts.keys():
        raise InputError("it lacks the metadata that `mbaops export` writes")

    def read(key: str) -> Any:
        """Files of mbaops 0.2 lack some keys."""
        return json.loads(facts.get(key, "null"))

    names, outputs = read("class_names"), session.get_outputs()[0].shape[1]
    return ModelConfig(
        facts["architecture"],
        outputs if isinstance(outputs, int) else len(names),
        task=facts["task"],
        class_names=names,
        palette=read("palette"),
        preprocessing=Preprocessing(**read("preprocessing") or {}),
        ignore_index=read("ignore_index"),
        metadata={"data": read("data")},
    )
