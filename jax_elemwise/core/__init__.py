"""Backends, the elementwise primitive, its lowering and its sharding."""
