"""Reads and edits serialized HLO modules."""

from jax_elemwise.plugin.hlo.graph import (
    CONTROL_FLOW,
    TUPLE,
    VIEWS,
    WHOLE,
    ArrayType,
    Fusion,
    Graph,
    Index,
    Origin,
    array_type,
    compares_totally,
    leaves,
    literal,
    nbytes,
    origin,
    tag,
)

__all__ = [
    "CONTROL_FLOW",
    "TUPLE",
    "VIEWS",
    "WHOLE",
    "ArrayType",
    "Fusion",
    "Graph",
    "Index",
    "Origin",
    "array_type",
    "compares_totally",
    "leaves",
    "literal",
    "nbytes",
    "origin",
    "tag",
]
