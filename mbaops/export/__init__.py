"""Models as ONNX files that run without mbaops."""

from mbaops.export.onnx_model import export_onnx
from mbaops.export.report import ExportReport

__all__ = ["ExportReport", "export_onnx"]
