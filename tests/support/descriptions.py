"""Hand-made kernel descriptions, which the tests of both code generators share."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_elemwise.ir import program
from jax_elemwise.ir.spec import Buffer, Kernel, LoopNest, View

I8, I16, I32, F32, BF16 = map(np.dtype, (np.int8, np.int16, np.int32, np.float32, jnp.bfloat16))


def traced(function, *dtypes):
    return program.trace("test", function, [jax.ShapeDtypeStruct((), d) for d in dtypes])


def dense(buffer, shape):
    return View(buffer, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


def view_of(buffer, numbers):
    """The view that selects `numbers`, a NumPy view of `arange(size)`."""
    return View(buffer, tuple(s // numbers.itemsize for s in numbers.strides), int(numbers.flat[0]))


def kernel_of(operands, results, *nests, aliases=()):
    buffers = tuple(Buffer(x.size, x.dtype) for x in operands)
    return Kernel("test", buffers, tuple(Buffer(*r) for r in results), nests, aliases)


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-100, 100, shape).astype(dtype)


I64, E4M3 = np.dtype(np.int64), np.dtype(jnp.float8_e4m3fn)


EXTENTS = (1, 2, 3, 4, 7, 16, 17, 32, 40, 129, 600, 2051, 9001)


def random_selection(rng, shape, written=False):
    """A buffer's size, and a strided, reversed, permuted or broadcast part of it."""
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, 3, -1] + [0, 0] * (not written), len(shape))
    margins = rng.choice([0, 0, 0, 1, 8], len(shape))
    stored = [max(1, shape[i] * abs(steps[i])) + margins[i] for i in order]
    whole = np.arange(math.prod(stored)).reshape(stored).transpose(np.argsort(order))
    part = whole[tuple(slice(m, None) for m in margins)]
    part = part[tuple(slice(None, None, step or 1) for step in steps)]
    return whole.size, np.broadcast_to(part, shape)


def _spanning(rng, shape, written):
    """A random selection whose buffer is cut to it: the size, strides, offset and elements."""
    _, part = random_selection(rng, shape, written)
    view = view_of(0, part)
    return int(np.ptp(part)) + 1, view.strides, view.offset - int(part.min()), part - part.min()


def random_case(seed):
    """A kernel, its operands, where it writes, and what."""
    rng, shape = np.random.default_rng(seed), (10**6,)
    while math.prod(shape) > 60_000:
        shape = tuple(map(int, rng.choice(EXTENTS, rng.integers(1, 5))))
    dtypes = [(I8, I16, I32, I64)[i] for i in rng.integers(0, 4, 3)]
    sizes, strides, offsets, places = zip(*(_spanning(rng, shape, i == 2) for i in range(3)))
    x, y, result = map(View, (0, 1, 0), strides, offsets)
    iota = View(None, tuple(map(int, rng.integers(-2, 3, len(shape)))), 5)
    operands = [numbers(n, d, seed) for n, d in zip(sizes[:2], dtypes)]

    def mix(x, y, i):
        return (x.astype(I32) + 3 * y.astype(I32) - i).astype(dtypes[2])

    nest = LoopNest(shape, traced(mix, *dtypes[:2], I32), (x, y, iota), (result,))
    indices = 5 + np.tensordot(iota.strides, np.indices(shape), 1)
    want = mix(operands[0][places[0]], operands[1][places[1]], indices.astype(I32))
    return kernel_of(operands, [(sizes[2], dtypes[2])], nest), operands, places[2], want


def unary(function, size, dtype=np.float32, aliases=()):
    buffer, view = Buffer(size, np.dtype(dtype)), View(0, (1,))
    scalar = traced(function, dtype)
    nest = LoopNest((size,), scalar, (view,), (view,))
    return Kernel("test", (buffer,), (buffer,), (nest,), aliases)


def halve(x):
    return x * 0.5
