"""Ops on many devices: the values on CPUs, and the collectives on four absent GPUs."""

import collections
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_elemwise as je
from jax_elemwise import offline, simulator
from tests.support import harness  # noqa: F401

SHAPES = ((8, 64), (64,), (8, 1))
SPECS = (P("rows", "columns"), P(), P("rows", None))
COLLECTIVE = r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def layer(module, activations):
    return lambda x, bias, scale: module.multiply(activations.silu(module.add(x, bias)), scale)


def step(function, style, mesh):
    """The result and every operand's gradient."""
    if style == "shard_map":
        specs = (SPECS[0], P("columns"), SPECS[2])
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=SPECS[0])

    def both_ways(*operands):
        result, backward = jax.vjp(function, *operands)
        return result, *backward(result)

    return both_ways


def mesh_of(devices, style):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    return Mesh(np.array(devices).reshape(2, 2), ("rows", "columns"), axis_types=(kind, kind))


def absent_operands(mesh):
    return [
        jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(SHAPES, SPECS, strict=True)
    ]


class ShardingTest(parameterized.TestCase):
    @parameterized.product(
        style=("automatic", "explicit", "shard_map"), backend=("auto", "simulate")
    )
    def test_values_and_gradients_on_four_cpus(self, style, backend):
        mesh, rng = mesh_of(jax.devices("cpu"), style), np.random.default_rng(0)
        operands = [
            jax.device_put(rng.normal(size=shape).astype("float32"), NamedSharding(mesh, spec))
            for shape, spec in zip(SHAPES, SPECS, strict=True)
        ]
        with jax.set_mesh(mesh):
            wanted = jax.jit(step(layer(jnp, jax.nn), style, mesh))(*operands)
            with je.backend(backend), simulator.recording() as launches:
                results = jax.block_until_ready(
                    jax.jit(step(layer(je, je), style, mesh))(*operands)
                )
        self.assertEqual(bool(launches), backend == "simulate")
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
            self.assertEqual(jax.typeof(got), jax.typeof(want))

    @parameterized.parameters(
        ("automatic", "auto"),
        ("explicit", "auto"),
        ("explicit", "pallas"),
        ("shard_map", "auto"),
        ("shard_map", "pallas"),
    )
    def test_no_collective_is_added_on_four_gpus(self, style, backend):
        mesh = mesh_of(offline.devices("h100", 4), style)
        with je.backend(backend):
            ours, theirs = (
                offline.build(step(function, style, mesh), *absent_operands(mesh))
                for function in (layer(je, je), layer(jnp, jax.nn))
            )
        counts = [collections.Counter(re.findall(COLLECTIVE, b.hlo)) for b in (ours, theirs)]
        self.assertNotEmpty(counts[1])
        self.assertEmpty(counts[0] - counts[1])
        if backend == "pallas":
            self.assertEqual(ours.pallas_kernels, 5)

    @parameterized.product(inner=(AxisType.Auto, AxisType.Explicit), wrap=(lambda f: f, je.fuse))
    def test_ops_run_where_the_axes_have_another_type(self, inner, wrap):
        outer = "explicit" if inner == AxisType.Auto else "automatic"
        mesh, x = mesh_of(jax.devices("cpu"), outer), np.linspace(-2, 2, 16, dtype="float32")

        def both_ways(sine):
            if inner == AxisType.Auto:
                changed = jax.sharding.auto_axes(sine, out_sharding=P("rows"))
            else:
                changed = jax.sharding.explicit_axes(sine, in_sharding=(P("rows"),))
            return jax.jit(step(changed, outer, mesh))(jax.device_put(x, P("rows")))

        with jax.set_mesh(mesh):
            np.testing.assert_allclose(both_ways(wrap(je.sin)), both_ways(jnp.sin), rtol=1e-5)

    @parameterized.product(
        function=(
            lambda m, w: m.tanh(w),
            lambda m, w: m.multiply(w, jax.lax.stop_gradient(w)),
            lambda m, w: m.astype(w, "bfloat16"),
            lambda m, w: m.multiply(w, 2.0),
        ),
        wrap=(lambda f: f, je.fuse),
    )
    def test_a_reduced_operand_has_the_types_that_it_has_in_jax(self, function, wrap):
        def both_ways(f):
            result, pullback = jax.vjp(f, w)
            terms = jnp.dot(x, x.T, out_sharding=P(unreduced={"rows"}))
            return result, *pullback(terms.astype(result.dtype))

        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")):
            values = np.arange(16, dtype="float32").reshape(4, 4) / 8
            w, x = (jax.device_put(values, s) for s in (P(reduced={"rows"}), P(None, "rows")))
            found = both_ways(wrap(lambda w: function(je, w)))
            for got, want in zip(found, both_ways(lambda w: function(jnp, w)), strict=True):
                self.assertEqual(jax.typeof(got), jax.typeof(want))
                np.testing.assert_allclose(*(jax.reshard(y, P()) for y in (got, want)), rtol=1e-5)

    @parameterized.parameters(lambda f: f, je.fuse)
    def test_unreduced_operands_are_added_before_their_sum_across_devices(self, wrap):
        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")):
            x = jax.device_put(np.arange(4, dtype="float32"), P("rows"))
            terms = jnp.dot(x, x, out_sharding=P(unreduced={"rows"}))
            total = wrap(je.add)(terms, terms)
            self.assertEqual(jax.typeof(total), jax.typeof(terms))
            self.assertEqual(jax.reshard(total, P()), 28)
            with je.backend("cpu"), self.assertRaisesRegex(NotImplementedError, "unreduced"):
                wrap(je.add)(terms, terms)

    def test_a_reduced_operand_gets_our_value(self):
        with jax.set_mesh(mesh_of(jax.devices("cpu"), "explicit")):
            x = jax.device_put(jnp.full(4, -11.5, "float16"), P(reduced={"rows"}))
            np.testing.assert_array_equal(je.sigmoid(x), np.float16(1 / (1 + np.exp(11.5))))
            np.testing.assert_array_equal(je.copysign(x, 2.0), np.float16(11.5))

    def test_pallas_refuses_to_gather_automatically_sharded_operands(self):
        x = absent_operands(mesh_of(offline.devices("h100", 4), "automatic"))[0]
        with je.backend("pallas"), self.assertRaisesRegex(NotImplementedError, "relu.*shard_map"):
            offline.build(je.relu, x)

    def test_an_eager_call_keeps_the_sharding(self):
        for style in ("automatic", "explicit"):
            layout = NamedSharding(mesh_of(jax.devices("cpu"), style), SPECS[0])
            got = je.add(jax.device_put(np.ones(SHAPES[0], "float32"), layout), 1.0)
            np.testing.assert_array_equal(got, np.full(SHAPES[0], 2))
            self.assertTrue(got.sharding.is_equivalent_to(layout, 2))

    def test_clashing_explicit_shardings_raise_as_in_jax(self):
        mesh = mesh_of(jax.devices("cpu"), "explicit")
        x, y = (jax.device_put(np.ones(4), NamedSharding(mesh, P(a))) for a in mesh.axis_names)
        with self.assertRaisesRegex(Exception, "add got incompatible shardings"):
            je.add(x, y)

    def test_shard_map_still_checks_varying_axes(self):
        mesh = mesh_of(jax.devices("cpu"), "shard_map")
        wrong = jax.shard_map(je.add, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P())
        with self.assertRaisesRegex(ValueError, "varying|replicat"):
            wrong(jnp.ones(4), jnp.ones(1))


PROCESS = """
import sys
import jax, numpy as np
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jax_elemwise as je

whole = np.linspace(-2, 2, 32, dtype="float32").reshape(4, 8)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",), axis_types=(kind,))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    x = jax.make_array_from_callback(whole.shape, rows, lambda at: whole[at])
    for scaled in (lambda w, x: je.tanh(je.multiply(x, w)), je.fuse(lambda w, x: je.tanh(x * w))):
        with jax.set_mesh(mesh):
            got = jax.jit(jax.grad(lambda w, x: scaled(w, x).sum()))(np.ones(8, "float32"), x)
        want = (whole / np.cosh(whole) ** 2).sum(0)
        np.testing.assert_allclose(got.addressable_data(0), want, atol=1e-5)
print("devices", jax.device_count())
"""


class DistributedTest(absltest.TestCase):
    def test_two_processes_on_loopback(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", PROCESS, address, str(rank)],
                env={**environment, "JAX_PLATFORMS": "cpu"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(2)
        ]
        for process in processes:
            self.addCleanup(process.kill)
        for process in processes:
            self.assertIn("devices 2", process.communicate(timeout=300)[0])


if __name__ == "__main__":
    absltest.main()
