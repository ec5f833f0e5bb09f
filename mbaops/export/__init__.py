"""Models as ONNX files that run without mbaops."""

from mbaops.export.onnx_model import ExportReport, export_onnx

__all__ = ["ExportReport", "export_onnx"]
