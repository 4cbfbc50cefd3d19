"""Quantized arrays and mixed dtypes."""
