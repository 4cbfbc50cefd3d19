"""Quantized arrays, mixed-precision operators and memory layouts."""
