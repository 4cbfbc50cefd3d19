"""The CPU's cases, in sets that `--set` names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mpmath

import jax_elemwise as je
from benchmarks import catalogue, references
from benchmarks.case import Case
from benchmarks.cpu import fused
from benchmarks.results import WORKLOAD_GROUPS
from jax_elemwise.diagnostics.operands import Operand

_MB = 2**20
_WORKLOAD_ELEMENTS = 2**21
_ROW = 4096
_UNARY = "relu sigmoid tanh silu gelu gelu_tanh mish softplus elu exp log sin erf log1p"
_POSITIVE = ("log", "log1p", "power", "gammaln")
# XLA's float64 functions are no better than ours, so these are the reference.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(mpmath, name) for name in ("exp", "log", "log1p", "sin", "tanh", "erf")},
    "sigmoid": mpmath.sigmoid,
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
    "gammaln": mpmath.loggamma,
    "power": mpmath.power,
    "arctan2": mpmath.atan2,
    "logaddexp": lambda a, b: mpmath.log(mpmath.exp(a) + mpmath.exp(b)),
}
# The reference's 1 + tanh cancels in the tail, and the other two have zeros away from the origin.
_FLOORS = {"gelu_tanh": 2.0**-20, "gammaln": 1.0, "logaddexp": 1.0}


def sets() -> dict[str, list[Case]]:
    workloads = [case for case in catalogue.cases() if case.group in WORKLOAD_GROUPS]
    return {
        "core": list(_core("core", 16 * _MB)),
        "cache": [*_core("cache", _MB // 16), *_core("cache", _MB)],
        "memory": list(_core("memory", 160 * _MB)),
        "pipeline": list(_pipelines()),
        "sweep": list(_sweep()),
        "workloads": workloads,
        "fused": list(fused.cases()),
    }


def sized(case: Case) -> Case:
    """The case as it is timed. The workloads are written for a GPU, and are cut down."""
    return case.reduced(_WORKLOAD_ELEMENTS) if case.group in WORKLOAD_GROUPS else case


@functools.cache
def _functions(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if name == "swiglu":
        return catalogue.fused(catalogue.swiglu), functools.partial(catalogue.swiglu, jax.nn)
    return getattr(je, name), references.function(name)


def _case(group: str, variant: str, dtype: str, *shapes: tuple[int, ...]) -> Case:
    name = variant.removesuffix("_tanh")
    domain = (0.1 if name in _POSITIVE else -math.inf, math.inf)
    return Case(
        group,
        name,
        *_functions(name),
        tuple(Operand(shape, dtype, domain, normal=True) for shape in shapes),
        {"approximate": False} if variant == "gelu" else {},
        floor=_FLOORS.get(variant, 0.0),
        exact=_EXACT[name] if dtype == "float64" else None,
    )


def _matrix(nbytes: int, dtype: str) -> tuple[int, int]:
    return nbytes // jnp.dtype(dtype).itemsize // _ROW, _ROW


def _core(group: str, nbytes: int) -> Iterator[Case]:
    """Fifty common functions, with about `nbytes` in each full operand."""

    def dense(name: str, dtype: str, arity: int = 1) -> Case:
        return _case(group, name, dtype, *[_matrix(nbytes, dtype)] * arity)

    for dtype in ("bfloat16", "float32"):
        yield from (dense(name, dtype) for name in _UNARY.split())
        yield from (dense(name, dtype, 2) for name in ("add", "power", "swiglu"))
    yield from (dense(name, "float16") for name in ("silu", "gelu"))
    planes, blocks = nbytes // 2**13, nbytes // 2**15
    images, channels = max(1, planes // 256), min(256, planes)
    yield _case(group, "add", "bfloat16", (images, channels, 56, 56), (channels, 1, 1))
    yield _case(group, "add", "float32", (blocks, 256, 32), (blocks, 1, 32))
    for name in _EXACT:
        yield dense(name, "float64", 2 if name in ("power", "arctan2", "logaddexp") else 1)


def _pipelines() -> Iterator[Case]:
    """A second call reads the result, so stores that bypass the cache show their cost."""
    for nbytes in (_MB, 4 * _MB, 16 * _MB, 160 * _MB):
        for name, dtype in (("gelu", "bfloat16"), ("relu", "float32"), ("exp", "float32")):
            case = _case("pipeline", name, dtype, _matrix(nbytes, dtype))
            yield dataclasses.replace(case, consumer="abs")


def _sweep() -> Iterator[Case]:
    for name, dtype, arity in (
        ("relu", "float32", 1),
        ("add", "float32", 2),
        ("exp", "float32", 1),
        ("tanh", "float32", 1),
        ("sin", "float32", 1),
        ("gelu", "bfloat16", 1),
        ("log", "float64", 1),
    ):
        yield from (_case("sweep", name, dtype, *[(10**n,)] * arity) for n in range(9))


def copy_for(case: Case) -> Case:
    """The cheapest op that moves as many bytes, with about the same ratio of reads to writes."""
    arity = 2 if case.bytes_moved > 2.5 * case.bytes_written else 1
    elements = max(1, case.bytes_moved // (arity + 1) // 4)
    copy = _case("copy", "abs" if arity == 1 else "add", "float32", *[(elements,)] * arity)
    return dataclasses.replace(copy, consumer=case.consumer)
