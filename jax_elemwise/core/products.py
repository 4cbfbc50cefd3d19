"""Recognises, while lowering, an operand whose activation XLA can fold into a matrix product."""

from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_elemwise._jax import compat
from jax_elemwise.ir.program import Program

_TRANSPARENT = ("stablehlo.reshape", "sdy.sharding_constraint")


def may_fold(ctx: mlir.LoweringRuleContext, program: Program, operand: Any) -> bool:
    """XLA folds the tanh form of gelu at no cost, but only as `jax.nn.gelu` writes it."""
    if program.name != "gelu_tanh" or compat.lowering_platforms(ctx) != ("cuda",):
        return False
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
