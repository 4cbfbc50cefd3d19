"""The cases in XNNPACK, as LiteRT models. It writes into buffers that are made beforehand."""

import importlib.metadata
import os
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

from benchmarks.peers import call as calls
from benchmarks.peers.call import Call, Ready

_DTYPES = ("float32", "float16", "int8")
_SAME_NAME = (
    "abs add ceil cos dequantize elu exp floor gelu hard_swish leaky_relu log maximum minimum "
    "relu round rsqrt sin sqrt tanh"
)
_OPERATORS = {name: name.upper() for name in _SAME_NAME.split()} | {
    "divide": "DIV",
    "hard_tanh": "RELU_N1_TO_1",
    "multiply": "MUL",
    "negative": "NEG",
    "power": "POW",
    "sigmoid": "LOGISTIC",
    "subtract": "SUB",
}
# The table of options that an op needs, and its fields.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "add": ("Add", {}),
    "subtract": ("Sub", {}),
    "multiply": ("Mul", {}),
    "divide": ("Div", {}),
    "gelu_tanh": ("Gelu", {"approximate": True}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.01}),
}


def describe() -> str:
    return f"of LiteRT {importlib.metadata.version('ai-edge-litert')}"


def _table(name: str, **fields: Any) -> Any:
    table = getattr(schema, f"{name}T")()
    vars(table).update(fields)
    return table


def _tensor(shape: tuple[int, ...], dtype: str, quantization: tuple[float, int] | None) -> Any:
    tensor = _table("Tensor", shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
    if quantization:
        scale, zero_point = quantization
        tensor.quantization = _table(
            "QuantizationParameters", scale=[scale], zeroPoint=[zero_point]
        )
    return tensor


def _model(call: Call, arrays: list[np.ndarray]) -> bytes:
    """The operands are the first tensors, and each stage adds one."""
    dtype, shape = arrays[0].dtype.name, np.broadcast_shapes(*(x.shape for x in arrays))
    sources: Any = (None, None)
    destination = None
    if call.name == "dequantize":
        sources, dtype = (calls.QUANTIZED_CONVERSION,), "float32"
    elif call.group == "quantized":
        sources, destination = calls.QUANTIZED_OPERANDS, calls.QUANTIZED_RESULTS[call.name]
    tensors = [_tensor(x.shape, x.dtype.name, source) for x, source in zip(arrays, sources)]
    inputs = latest = list(range(len(arrays)))
    operators, codes = [], []
    for stage in call.stages:
        operator = _table("Operator", opcodeIndex=len(codes), inputs=latest, outputs=[len(tensors)])
        if stage.variant in _OPTIONS:
            name, fields = _OPTIONS[stage.variant]
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{name}Options")
            operator.builtinOptions = _table(f"{name}Options", **fields)
        code = getattr(schema.BuiltinOperator, _OPERATORS[stage.name])
        codes.append(_table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        operators.append(operator)
        tensors.append(_tensor(shape, dtype, destination))
        latest = operator.outputs
    graph = _table("SubGraph", tensors=tensors, operators=operators, inputs=inputs, outputs=latest)
    model = _table(
        "Model", version=3, buffers=[_table("Buffer")], subgraphs=[graph], operatorCodes=codes
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def prepare(column: str, call: Call, arrays: list[np.ndarray]) -> Ready | None:
    if call.name not in _OPERATORS or call.group == "gradient":
        return None
    dtype = arrays[0].dtype.name
    if dtype not in _DTYPES or (dtype == "int8") != (call.group == "quantized"):
        return None
    runner = interpreter.Interpreter(model_content=_model(call, arrays), num_threads=os.cpu_count())
    try:
        runner.allocate_tensors()
    except RuntimeError:  # Neither XNNPACK nor LiteRT's own kernels take the op in this dtype.
        return None
    output = runner.get_output_details()[0]["index"]
    delegated = [op for op in runner._get_ops_details() if op["op_name"] == "DELEGATE"]
    if not any(0 in op["inputs"] and output in op["outputs"] for op in delegated):
        return None
    for index, array in enumerate(arrays):
        runner.set_tensor(index, array)

    def results() -> list[np.ndarray]:
        runner.invoke()
        return [runner.get_tensor(output)]

    return Ready(runner.invoke, results)
