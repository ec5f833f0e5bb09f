"""Running a trained model on images and video."""

from mbaops.extras import require

require("train", "cv2", "numpy", "PIL", "rich")

from mbaops.inference.files import PredictReport, predict  # noqa: E402
from mbaops.inference.predictor import Predictor  # noqa: E402

__all__ = ["PredictReport", "Predictor", "predict"]
