"""Fused CPU and CUDA kernels for semantic segmentation in PyTorch."""
