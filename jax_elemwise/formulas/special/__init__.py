"""SciPy's special functions. Each is one formula for every route; float32's serves narrower types.

Most fits give only a small correction to a simple expression. That keeps the rounding errors of a
long polynomial out of the result.
"""
