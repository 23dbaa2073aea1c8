"""The ONNX operators that are each one of refcomp's, with the same inputs in the same order."""

from __future__ import annotations

from refcomp import ops
from refcomp.frontend.onnx.context import Reader


def _one(name: str, **params: str) -> Reader:
    """The reader that calls an operator. `params` has the parameter that each of the node's attributes goes to."""
    return lambda scope, *inputs, **given: ops.OPERATORS[name](*inputs, **{params[key]: given[key] for key in given})


def _each(*names: str) -> list[Reader]:
    return list(map(_one, names))


Add, Sub, Mul, Div, Pow, Neg, Abs = _each("add", "subtract", "multiply", "divide", "power", "negative", "absolute")
Equal, Less, LessOrEqual, Greater, GreaterOrEqual = _each("equal", "less", "less_equal", "greater", "greater_equal")
And, Or, Xor, Not = _each("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot = And, Or, Xor, Not
Floor, Ceil, Round, Sign, Sqrt, Erf = _each("floor", "ceil", "rint", "sign", "sqrt", "erf")
Exp, Expm1, Log, Log1p, Sigmoid, Softplus = _each("exp", "expm1", "log", "log1p", "sigmoid", "softplus")
Sin, Cos, Tan, Asin, Acos, Atan = _each("sin", "cos", "tan", "asin", "acos", "atan")
Sinh, Cosh, Tanh, Asinh, Acosh, Atanh = _each("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
Relu, Where, MatMul, Det = _each("relu", "where", "matmul", "determinant")
LeakyRelu = _one("leaky_relu", alpha="slope")
Gelu = _one("gelu", approximate="approximate")
Transpose = _one("transpose", perm="axes")
Gather = _one("gather", axis="axis")
GatherElements = _one("gather_elements", axis="axis")
GatherND = _one("gather_nd", batch_dims="batch")
Scatter = ScatterElements = _one("scatter_elements", axis="axis", reduction="combine")
ScatterND = _one("scatter_nd", reduction="combine")
