"""`dynamic_update_slice` for the XLA route, in a form that XLA cannot run wrongly in place.

Before JAX 0.12.2, XLA on a CPU overwrites the operand of an update that a reshape follows, even
while it computes the new values from that operand. A stencil then reads its own results.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def updated(x: Array, update: Array, *starts: Array | np.ndarray) -> Array:
    """An update at a known place becomes a selection, which XLA fuses with its neighbours."""
    if not all(isinstance(n, int | np.ndarray) for n in (*starts, *x.shape, *update.shape)):
        return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)
    room = np.subtract(x.shape, update.shape)
    gaps = [(int(a), int(n - a), 0) for a, n in zip(np.clip(starts, 0, room), room, strict=True)]
    tests = []
    for axis in np.flatnonzero(room):
        others = [i for i in range(x.ndim) if i != axis]
        place = lax.expand_dims(lax.iota(np.int32, x.shape[axis]), others)
        tests += [place >= gaps[axis][0], place < x.shape[axis] - gaps[axis][1]]
    inside = functools.reduce(operator.and_, tests, jnp.array(True))
    return jnp.where(inside, lax.pad(update, np.zeros((), x.dtype), gaps), x)
