"""A traced JAX function as an ONNX graph, in which the batch size stays free."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from jaxrl.core.errors import UserError

BATCH = "batch"
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)

# From the graph, an equation and its inputs' names to the name of its output, or a list of them.
Rule = Callable[..., Any]


def narrowed(dtype: Any) -> np.dtype:
    """Runtimes have every operator for float32, int32 and bool, and few for other types."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(bool if dtype == np.bool_ else np.int32)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Nodes under construction. A value is the name of a tensor."""

    def __init__(self, rules: Mapping[str, Rule], batched_input: str) -> None:
        self._rules = rules
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._batch = self.node("Shape", batched_input, start=0, end=1)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=element_type(dtype))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector of whole numbers, of which some may depend on the batch size."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(sizes, np.int64)
        parts = (self._size(ast.parse(str(size), mode="eval").body) for size in sizes)
        return self.node("Concat", *parts, axis=0)

    def _size(self, term: ast.expr) -> str:
        match term:
            case ast.Name():
                return self._batch
            case ast.Constant(value):
                return self.constant([value], np.int64)
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                return self.node(_ARITHMETIC[type(operator)], self._size(left), self._size(right))
        raise unsupported(f"an array of size {ast.unparse(term)}")

    def call(self, closed: Any, inputs: Sequence[str], wanted: Sequence[bool]) -> list[str]:
        """Add a jaxpr's nodes, and return its outputs. Those not `wanted` may be ""."""
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self.constant(value, narrowed(variable.aval.dtype))

        def read(atom: Any) -> str:
            dtype = narrowed(atom.aval.dtype)
            is_literal = isinstance(atom, Literal)
            return self.constant(atom.val, dtype) if is_literal else values.get(atom, "")

        equations, used = _needed(jaxpr, wanted)
        for equation in equations:
            kind, arguments = equation.primitive.name, list(map(read, equation.invars))
            if kind in _CALLS:
                body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                results = self.call(body, arguments, [out in used for out in equation.outvars])
            elif kind in self._rules:
                results = self._rules[kind](self, equation, *arguments)
            else:
                raise unsupported(f"the JAX primitive '{kind}'")
            results = [results] if isinstance(results, str) else results
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def finish(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, tuple[str, Any]]
    ) -> onnx.GraphProto:
        """`inputs` gives each name a shape and a dtype, and `outputs` a value and the same."""
        ends = [
            helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()
        ]
        nodes, used = [], set(outputs)
        for node in reversed(self._nodes + ends):
            if node.output[0] in used:
                nodes.append(node)
                used.update(node.input)
        return helper.make_graph(
            nodes[::-1],
            "policy",
            [_declared(name, array) for name, array in inputs.items()],
            [_declared(name, array) for name, (_, array) in outputs.items()],
            [constant for constant in self._constants if constant.name in used],
        )


def _needed(jaxpr: Any, wanted: Sequence[bool]) -> tuple[list[Any], set[Any]]:
    """The equations and variables that lead to the wanted outputs."""

    def variables(atoms: Any) -> set[Any]:
        return {atom for atom in atoms if not isinstance(atom, Literal)}

    used = variables(out for out, keep in zip(jaxpr.outvars, wanted, strict=True) if keep)
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not used.isdisjoint(equation.outvars):
            equations.append(equation)
            used |= variables(equation.invars)
    return equations[::-1], used


def _declared(name: str, array: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(array.dtype), [BATCH, *array.shape[1:]])


def unsupported(what: str) -> UserError:
    return UserError(
        f"The policy uses {what}, which has no ONNX translation here. Write the network without "
        "it, or export to a file that ends in .jax."
    )
