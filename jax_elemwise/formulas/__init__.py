"""Each op as arithmetic on scalars, written once for every target.

Formulas share these terms:

- `dtype` is the type that the result is rounded to. Float operands come widened to 32 or 64 bits.
- A *low-precision* formula serves results of 16 bits or fewer: see `precision.py`.
- A *slope* is a first derivative, and a *curvature* a second.
- `low` is the rounding error of the value beside it, so the two add up to the exact one.
- *single* and *double* are float32 and float64, and a *word* is a float's bits as an integer.
- A number is *flushed* when hardware takes it for zero because it is subnormal.
- The *cold* path is what `intrinsics.rare` computes only for unusual inputs.
"""
