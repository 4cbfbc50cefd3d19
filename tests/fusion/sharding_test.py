"""Fused functions on many devices: values on CPUs, and collectives on four absent GPUs."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.core import lowering
from tests.support import harness
from tests.support.operands import backend as kernels_of

COLLECTIVE = r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
BOTH = P("rows", "columns")


def layer(x, bias, scale):
    return jax.nn.silu(x + bias) * scale


def rotation(x, angle):
    a, b = x[..., :4], x[..., 4:]
    return jnp.concatenate([a * angle - b, b * angle + a], -1).reshape(x.shape[0], -1)


def ramp(x):
    return x * x * jnp.arange(x.shape[1]) + jnp.stack([x, -x])[1]


# Each is our function, JAX's, the result's spec, and each operand's shape and spec.
CASES = {
    "layer": (je.fuse(layer), layer, BOTH, ((8, 64), BOTH), ((64,), P()), ((8, 1), P("rows"))),
    "rotation": (je.fuse(rotation), rotation, BOTH, ((4, 6, 8), BOTH), ((4, 1, 4), P("rows"))),
    "ramp": (je.fuse(ramp), ramp, BOTH, ((4, 16), BOTH)),
    "glu": (je.glu, jax.nn.glu, P(("rows", "columns")), ((8, 16), P(("rows", "columns")))),
}


def mesh_of(devices, style):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    return Mesh(np.array(devices).reshape(2, 2), ("rows", "columns"), axis_types=(kind, kind))


def steps(case, style, mesh):
    """Our function's and JAX's, each giving the result and every operand's gradient."""
    *functions, result_spec = CASES[case][:3]
    specs = tuple(P("columns") if shape == (64,) else spec for shape, spec in CASES[case][3:])

    def step(function):
        if style == "shard_map":
            function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=result_spec)

        def both_ways(*operands):
            result, backward = jax.vjp(function, *operands)
            return result, *backward(result)

        return both_ways

    return map(step, functions)


class ShardingTest(parameterized.TestCase):
    @parameterized.product(
        ({"style": "automatic", "backend": "auto"},)
        + tuple(
            {"style": s, "backend": b}
            for s in ("explicit", "shard_map")
            for b in ("auto", "simulate")
        ),
        case=tuple(CASES) if harness.FULL else ("layer", "rotation", "ramp"),
    )
    def test_values_and_gradients_on_four_cpus(self, case, style, backend):
        mesh, rng = mesh_of(jax.devices("cpu"), style), np.random.default_rng(0)
        operands = [
            jax.device_put(rng.normal(size=shape).astype("float32"), NamedSharding(mesh, spec))
            for shape, spec in CASES[case][3:]
        ]
        ours, theirs = map(jax.jit, steps(case, style, mesh))
        with jax.set_mesh(mesh):
            wanted = theirs(*operands)
            with je.backend(backend), lowering.recording() as routes:
                results = ours(*operands)
        self.assertEqual([r.kernel is not None for r in routes], [backend == "simulate"] * 2)
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
            self.assertEqual(jax.typeof(got), jax.typeof(want))

    @parameterized.product(
        (
            {"style": "automatic", "backend": "auto"},
            {"style": "explicit", "backend": "auto"},
            {"style": "explicit", "backend": "pallas"},
            {"style": "shard_map", "backend": "auto"},
        ),
        case=tuple(CASES) if harness.FULL else ("layer",),
    )
    def test_no_collective_is_added_on_four_gpus(self, case, style, backend):
        mesh = mesh_of(offline.devices("h100", 4), style)
        operands = [
            jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, spec))
            for shape, spec in CASES[case][3:]
        ]
        with je.backend(backend):
            ours, theirs = (offline.build(step, *operands) for step in steps(case, style, mesh))
        counts = [collections.Counter(re.findall(COLLECTIVE, b.hlo)) for b in (ours, theirs)]
        self.assertEmpty(counts[0] - counts[1])
        self.assertEqual(bool(counts[1]), case in ("layer", "rotation"))
        if backend == "pallas" or (style == "shard_map" and case != "glu"):
            self.assertEqual(ours.pallas_kernels, 2)

    @parameterized.parameters(lambda x: x[::-1] * 2, lambda x: jnp.pad(x, 4) * 2)
    def test_a_move_between_devices_is_left_to_xla(self, f):
        mesh = mesh_of(jax.devices("cpu"), "automatic")
        x = jax.device_put(np.arange(8.0), NamedSharding(mesh, P("rows")))
        np.testing.assert_array_equal(je.fuse(f)(x), f(x))

    def test_a_kernel_never_stands_in_for_a_move_between_devices(self):
        mesh = mesh_of(jax.devices("cpu"), "explicit")
        x = jax.device_put(np.arange(16.0).reshape(4, 4), NamedSharding(mesh, P("rows")))
        moves = (
            lambda x: jax.reshard(x, P(None, "rows")) * 2,
            lambda x: jnp.reshape(x, (4, 4, 1), out_sharding=P(None, "rows")) * 2,
        )
        for f in moves:
            with jax.set_mesh(mesh):
                np.testing.assert_array_equal(je.fuse(f)(x), f(x))
                with (
                    je.backend("simulate"),
                    self.assertRaisesRegex(NotImplementedError, "devices|gather"),
                ):
                    je.fuse(f)(x)

    @parameterized.parameters(
        lambda x: x - x.max(-1, keepdims=True),
        lambda x: x - x.min(-1, keepdims=True),
        jax.nn.softmax,
    )
    def test_a_kernel_takes_an_extremum_only_of_whole_rows(self, f):
        values = np.arange(512, dtype="float32").reshape(4, 128) / 64
        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")):
            whole, cut = (jax.device_put(values, spec) for spec in (P("rows"), BOTH))
            np.testing.assert_allclose(je.fuse(f)(cut), f(cut), rtol=1e-5)
            with kernels_of("cpu"):
                np.testing.assert_allclose(je.fuse(f)(whole), f(whole), rtol=1e-5)
                with self.assertRaisesRegex(NotImplementedError, "between devices"):
                    je.fuse(f)(cut)

    @parameterized.parameters("cpu", "simulate")
    def test_the_gradient_of_a_replicated_operand_is_gathered_after_the_kernel(self, backend):
        values = np.arange(64, dtype="float32").reshape(4, 16)
        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")), kernels_of(backend):
            x, y = (jax.device_put(values, spec) for spec in (P("rows"), P()))
            got = jax.grad(lambda y: je.fuse(lambda x, y: x * y * y)(x, y).sum())(y)
            np.testing.assert_array_equal(got, 2 * values * values)

    def test_a_kernel_without_operands_runs_under_a_mesh(self):
        want = je.alibi(4, 2)
        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")), kernels_of("cpu"):
            np.testing.assert_array_equal(je.alibi(4, 2), want)
            np.testing.assert_array_equal(je.fuse(lambda: jnp.arange(8.0) * 2)(), range(0, 16, 2))

    def test_shard_map_tracks_which_results_vary(self):
        mesh = mesh_of(jax.devices("cpu"), "shard_map")
        f = je.fuse(lambda x, n: (x * n + jax.lax.axis_index("rows"), n + 1))

        def mapped(*out_specs):
            return jax.shard_map(f, mesh=mesh, in_specs=(P("rows"), P()), out_specs=out_specs)

        with je.backend("simulate"):
            x, n = jax.jit(mapped(P("rows"), P()))(jnp.ones(4), 3.0)
        np.testing.assert_array_equal([*x, n], [3, 3, 4, 4, 4])
        with self.assertRaisesRegex(ValueError, "varying|replicat"):
            mapped(P(), P())(jnp.ones(4), 3.0)


if __name__ == "__main__":
    absltest.main()
