"""Fused functions beside XLA's kernels for them, in counts of an H100's instructions."""

import math
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import random

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.offline import machine_code
from tests.support import harness, hlo_reference

SHAPE = (4096, 4096)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, t: (jnp.where(abs(x) < 1, t, 0),))


def dropout(x, key):
    return jnp.where(random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


# The operands, of which "m" is a matrix, "v" a vector and "k" a key, and the function.
FUNCTIONS = {
    "polyval": ("m", lambda x: jnp.polyval(jnp.array([1, -2, 3, 0.5, 2, 7], x.dtype), x)),
    "select": ("mm", lambda x, y: jnp.select([x < -1, x < y], [x * y, x + y], 0.5)),
    "piecewise": ("m", lambda x: jnp.piecewise(x, [x < 0, x > 1], [jnp.negative, jnp.square, 0.5])),
    "custom_vjp": ("mm", lambda x, t: jax.vjp(lambda v: straight_through(v * 3) * v, x)[1](t)),
    "stencil": ("m", lambda x: x.at[1:-1].set(x[2:] + x[:-2] - 2 * x[1:-1])),
    "added_columns": ("mm", lambda x, y: x.at[:, 8:-8].add(y[:, 8:-8] * 3)),
    "outer": ("vv", lambda x, y: jnp.outer(x, y) + 1),
    "sum": ("mm", lambda x, y: jnp.sum((x - y) ** 2)),
    "row_sums": ("mm", lambda x, y: jnp.sum(x * y, 1)),
    "column_means": ("mm", lambda x, y: jnp.mean(x * y, 0)),
    "bits": ("mk", lambda x, key: random.bits(key, SHAPE, f"uint{8 * x.dtype.itemsize}")),
    "bernoulli": ("k", lambda key: random.bernoulli(key, 0.3, SHAPE)),
    "uniform": ("mk", lambda x, key: random.uniform(key, SHAPE, x.dtype)),
    "normal": ("mk", lambda x, key: random.normal(key, SHAPE, x.dtype)),
    "dropout": ("mk", dropout),
}


def build(function, *args):
    with je.backend("pallas"):
        return offline.build(function, *args, compiler_options={"xla_gpu_autotune_level": 0})


def executed(built):
    """The instructions of all threads of all launches, each thread on its ordinary path."""
    entry = hlo_reference.parse(built.hlo)["ENTRY"]
    launches = [x for name, x in entry.items() if name != "ROOT"]
    ours = [x for x in launches if "mosaic_gpu" in x["custom_call_target"]]
    paths = [machine_code.Path(tuple(machine_code.hot_path(x))) for x in built.sass[: len(ours)]]
    found = list(zip(ours, paths, strict=True))
    sections = re.split(r"^(?=\s*\.section\s+\.text\.)", "".join(built.sass), flags=re.M)
    for line in launches:
        symbol = re.sub(r"\W", "_", line.name)
        own = [x for x in sections if re.match(rf"\s*\.section\s+\.text\.{symbol},", x)]
        found += [(line, machine_code.Path(tuple(machine_code.hot_path(x)))) for x in own]

    def threads(line, path):
        """A sum's loop is once on its path, so its loads tell how often that runs."""
        read = sum(nbytes(entry[name]) for name in line.operands)
        if read < 4 * nbytes(line):
            return nbytes(line) / path.stored_bytes
        loads = (x.replace("LDG", "STG") for x in path.instructions if x.startswith("LDG"))
        return read / machine_code.Path(tuple(loads)).stored_bytes

    return sum(path.count() * threads(line, path) for line, path in found)


def nbytes(line):
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", line.type)
    return sum(int(bits or 8) // 8 * math.prod(hlo_reference.integers(x)) for bits, x in arrays)


class FusedCountsTest(parameterized.TestCase):
    @parameterized.product(
        name=list(FUNCTIONS) if harness.FULL else ["dropout", "sum"],
        dtype=["float32", "bfloat16"] if harness.FULL else ["float32"],
    )
    def test_takes_no_more_instructions_than_xla(self, name, dtype):
        kinds, function = FUNCTIONS[name]
        shapes = {"m": (SHAPE, dtype), "v": (SHAPE[:1], dtype), "k": ((2,), "uint32")}
        args = [jax.ShapeDtypeStruct(*shapes[kind]) for kind in kinds]

        def with_keys(f):
            return lambda *xs: f(*(random.wrap_key_data(x) if x.size == 2 else x for x in xs))

        ours, theirs = (build(with_keys(f), *args) for f in (je.fuse(function), function))
        self.assertEqual((ours.pallas_kernels, theirs.pallas_kernels), (1, 0))
        self.assertBetween(executed(ours), math.prod(SHAPE), executed(theirs))

    @parameterized.parameters([3, 37] if harness.FULL else [3])
    def test_a_step_over_many_arrays_takes_no_more_than_xla(self, count):
        def step(weights, moments, gradients):
            moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, gradients)
            return jax.tree.map(lambda w, m: w - 0.1 * m, weights, moments), moments

        arrays = [jax.ShapeDtypeStruct((1024 * (1 + i % 5), 1024), "f4") for i in range(count)]
        ours, alone = build(je.fuse(step), *[arrays] * 3), build(step, *arrays[:1] * 3)
        self.assertEqual((ours.pallas_kernels, ours.xla_kernels, alone.xla_kernels), (1, 0, 1))
        each, theirs = (x.hot.count() / x.hot.stored_bytes for x in (ours, alone))
        self.assertLessEqual(each, theirs)


if __name__ == "__main__":
    absltest.main()
