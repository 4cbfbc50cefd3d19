"""Times the first compile of a deep model, each time in a new process."""

import contextlib
import dataclasses
import multiprocessing
import time
from concurrent import futures
from typing import Any, NamedTuple

import jax

from benchmarks.models import measurement, networks
from jax_elemwise import offline
from jax_elemwise.core import targets
from jax_elemwise.diagnostics import measuring
from jax_elemwise.diagnostics.launches import Launches

LAYERS = 24
MOST_GROWTH = 1.2


class Compile(NamedTuple):
    """Wall-clock seconds from tracing to an executable, and how many kernels of ours that calls."""

    seconds: float
    kernels: int


def measure(name: str, *, target: str, small: bool, repeats: int = 3) -> dict[str, Compile]:
    """Each variant's fastest compile."""
    spawn = multiprocessing.get_context("spawn")
    with futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        runs = [
            {
                v: pool.submit(_compile, name, v, target, small).result()
                for v in measurement.VARIANTS
            }
            for _ in range(repeats)
        ]
    return {variant: min(run[variant] for run in runs) for variant in measurement.VARIANTS}


def _compile(name: str, variant: str, target: str, small: bool) -> Compile:
    measuring.select_platform()
    jax.config.update("jax_enable_compilation_cache", False)
    family, kind = name.split("-")
    make, size = networks.MODELS[family]
    model = make(measurement.SMALL if small else dataclasses.replace(size, layers=LAYERS))
    arguments = model.weights, model.inputs
    options: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        if jax.default_backend() != "gpu":
            # An offline build keeps Mosaic in a second process, whose start no user waits for.
            (device,) = offline.devices(target)
            stack.enter_context(targets.as_present(device))
            place = jax.sharding.make_single_device_sharding(device)
            arguments = jax.tree.map(lambda x: x.update(sharding=place), arguments)
            options["xla_gpu_autotune_level"] = 0
        step, donated = model.step(kind, stack.enter_context(measurement.using(variant)))
        start = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=donated).lower(*arguments).compile(options)
        seconds = time.perf_counter() - start
    return Compile(seconds, Launches(compiled).pallas_kernels)
