"""Recognises, while lowering, an operand whose activation XLA can fold into a matrix product."""

import contextlib
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_elemwise._jax import compat
from jax_elemwise.core import lowering
from jax_elemwise.ir import tags
from jax_elemwise.ir.program import Program

_TRANSPARENT = ("stablehlo.reshape", "sdy.sharding_constraint")


def folding_tag(
    ctx: mlir.LoweringRuleContext, program: Program, operand: Any
) -> contextlib.ContextDecorator | None:
    """The tag under which to lower JAX's form of the op, or `None` to lower our formula.

    XLA can fold the tanh form of gelu at no cost, but only as `jax.nn.gelu` writes it. Where it
    then does not, the pass has to put our formula back, so without the pass nothing is folded.
    """
    if program.name != "gelu_tanh" or compat.lowering_platforms(ctx) != ("cuda",):
        return None
    dtype = program.outputs[0].dtype
    is_float = dtype == program.inputs[0].dtype
    if not (is_float and dtype.itemsize in (2, 4) and _is_product(ctx, operand)):
        return None
    target = lowering.pass_target(ctx)
    return None if target is None else tags.op(f"{tags.FOLDABLE}{dtype}", target.version)


def _is_product(ctx: mlir.LoweringRuleContext, operand: Any) -> bool:
    """Whether it is a matrix product, perhaps plus a bias."""
    producer = _producer(ctx, operand)
    terms = [producer]
    if producer is not None and producer.name == "stablehlo.add":
        terms = [_producer(ctx, x) for x in producer.operands]
    names = {term.name if term is not None else None for term in terms}
    return names - {"stablehlo.broadcast_in_dim"} == {"stablehlo.dot_general"}


def _producer(ctx: mlir.LoweringRuleContext, value: Any) -> Any:
    """The operation that computes `value`, or `None` for an argument of the function."""
    while not isinstance(value.owner, ir.Block):
        operation = value.owner.operation
        if operation.name == "func.call":  # as for `jnp.einsum`
            callee = ctx.module_context.symbol_table[operation.attributes["callee"].value]
            *_, returned = callee.regions[0].blocks[0].operations
            value = returned.operands[ir.OpResult(value).result_number]
        elif operation.name in _TRANSPARENT:
            value = operation.operands[0]
        else:
            return operation
    return None
