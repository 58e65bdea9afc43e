"""The ONNX nodes for each JAX primitive. A rule takes the graph, an equation and its inputs."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl.runs.onnx_graph import Graph, Rule, narrowed, unsupported

_NAMESAKES = "Add Sub Mul Div Pow Max Min Neg Abs Sign Exp Log Sqrt Tanh Sin Cos Erf Floor Ceil"
_LOGIC = ("And", "Or", "Xor", "Not")
_SAME = {
    **{name.lower(): name for name in (*_NAMESAKES.split(), *_LOGIC)},
    **dict.fromkeys(("stop_gradient", "copy", "name"), "Identity"),
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def _shape(variable: Any) -> tuple[Any, ...]:
    return variable.aval.shape


def _dtype(eqn: Any) -> np.dtype:
    return narrowed(eqn.outvars[0].aval.dtype)


def _same(kind: str) -> Rule:
    def rule(graph: Graph, eqn: Any, *inputs: str) -> str:
        if kind in _LOGIC and _dtype(eqn) != np.bool_:
            raise unsupported(f"a bitwise '{eqn.primitive.name}'")
        return graph.node(kind, *inputs)

    return rule


def _one(graph: Graph) -> str:
    return graph.constant(1, np.float32)


def _integer_pow(graph: Graph, eqn: Any, x: str) -> str:
    power = eqn.params["y"]
    factors = [x] * abs(power) or [graph.node("Pow", x, graph.constant(0, np.float32))]
    product = functools.reduce(functools.partial(graph.node, "Mul"), factors)
    return graph.node("Reciprocal", product) if power < 0 else product


def _round(graph: Graph, eqn: Any, x: str) -> str:
    if eqn.params["rounding_method"].name != "TO_NEAREST_EVEN":
        raise unsupported("rounding away from zero")
    return graph.node("Round", x)


def _select(graph: Graph, eqn: Any, which: str, *cases: str) -> str:
    flags = _dtype(eqn) == np.bool_  # ONNX Runtime cannot choose among these
    result, *others = (graph.cast(case, np.int32) if flags else case for case in cases)
    for index, case in enumerate(others, start=1):
        chosen = which
        if eqn.invars[0].aval.dtype != np.bool_:
            chosen = graph.node("Equal", which, graph.constant(index, np.int32))
        result = graph.node("Where", chosen, case, result)
    return graph.cast(result, bool) if flags else result


def _reduce(kind: str) -> Rule:
    def rule(graph: Graph, eqn: Any, x: str) -> str:
        flags, axes = _dtype(eqn) == np.bool_, graph.sizes(eqn.params["axes"])
        x = graph.cast(x, np.int32) if flags else x
        result = graph.node(f"Reduce{kind}", x, axes, keepdims=0, noop_with_empty_axes=1)
        return graph.cast(result, bool) if flags else result

    return rule


def _arg(kind: str) -> Rule:
    def rule(graph: Graph, eqn: Any, x: str) -> str:
        x = graph.cast(x, np.int32) if eqn.invars[0].aval.dtype == np.bool_ else x
        return graph.cast(graph.node(kind, x, axis=eqn.params["axes"][0], keepdims=0), np.int32)

    return rule


def _cumsum(graph: Graph, eqn: Any, x: str) -> str:
    axis = graph.constant(eqn.params["axis"], np.int64)
    return graph.node("CumSum", x, axis, reverse=int(eqn.params["reverse"]))


def _transpose(graph: Graph, x: str, order: Sequence[int]) -> str:
    order = list(map(int, order))
    return x if order == sorted(order) else graph.node("Transpose", x, perm=order)


def _shaped(graph: Graph, x: str, shape: Sequence[Any]) -> str:
    return graph.node("Reshape", x, graph.sizes(shape), allowzero=1)


def _reshape(graph: Graph, eqn: Any, x: str) -> str:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return _shaped(graph, _transpose(graph, x, order or ()), _shape(eqn.outvars[0]))


def _placed(graph: Graph, x: str, axes: Sequence[int], rank: int) -> str:
    """`x` with its axes at the places `axes`, and others of size 1 between them."""
    added = [axis for axis in range(rank) if axis not in axes]
    return graph.node("Unsqueeze", x, graph.sizes(added)) if added else x


def _spread(graph: Graph, x: str, axes: Sequence[int], shape: Sequence[Any]) -> str:
    return graph.node("Expand", _placed(graph, x, axes, len(shape)), graph.sizes(shape))


def _broadcast(graph: Graph, eqn: Any, x: str) -> str:
    return _spread(graph, x, eqn.params["broadcast_dimensions"], _shape(eqn.outvars[0]))


def _scalar(graph: Graph, size: Any) -> str:
    return graph.cast(_shaped(graph, graph.sizes([size]), ()), np.int32)


def _count(graph: Graph, size: Any) -> str:
    zero, one = (graph.constant(value, np.int32) for value in (0, 1))
    return graph.node("Range", zero, _scalar(graph, size), one)


def _iota(graph: Graph, eqn: Any) -> str:
    axis, shape = eqn.params["dimension"], _shape(eqn.outvars[0])
    return _spread(graph, graph.cast(_count(graph, shape[axis]), _dtype(eqn)), [axis], shape)


def _cut(graph: Graph, x: str, *bounds: Sequence[Any]) -> str:
    """`bounds` are the starts and the ends, and optionally the axes and the strides."""
    return graph.node("Slice", x, *map(graph.sizes, bounds))


def _slice(graph: Graph, eqn: Any, x: str) -> str:
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    strides = eqn.params["strides"] or [1] * len(starts)
    return _cut(graph, x, starts, ends, list(range(len(starts))), strides)


def _clamped(graph: Graph, start: str, most: Any) -> str:
    return graph.node("Clip", start, graph.constant(0, np.int32), _scalar(graph, most))


def _dynamic_slice(graph: Graph, eqn: Any, x: str, *starts: str) -> str:
    sizes = eqn.params["slice_sizes"]
    room = (whole - size for whole, size in zip(_shape(eqn.invars[0]), sizes, strict=True))
    kept = (_shaped(graph, _clamped(graph, *pair), [1]) for pair in zip(starts, room, strict=True))
    first = graph.cast(graph.node("Concat", *kept, axis=0), np.int64)
    return graph.node("Slice", x, first, graph.node("Add", first, graph.sizes(sizes)))


def _split(graph: Graph, eqn: Any, x: str) -> list[str]:
    """Also `unstack`, whose parts lack the axis."""
    axis, parts, start = eqn.params["axis"], [], 0
    for place, part in enumerate(eqn.outvars):
        end = start + (eqn.params["sizes"][place] if "sizes" in eqn.params else 1)
        parts.append(_shaped(graph, _cut(graph, x, [start], [end], [axis]), _shape(part)))
        start = end
    return parts


def _stack(graph: Graph, eqn: Any, *parts: str) -> str:
    axis = eqn.params["axis"]
    parts = tuple(graph.node("Unsqueeze", part, graph.sizes([axis])) for part in parts)
    return graph.node("Concat", *parts, axis=axis)


def _reverse(graph: Graph, eqn: Any, x: str) -> str:
    axes = eqn.params["dimensions"]
    return _cut(graph, x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes))


def _padded(graph: Graph, x: str, edges: Sequence[Sequence[Any]], fill: str) -> str:
    before, after = ([edge[side] for edge in edges] for side in (0, 1))
    return graph.node("Pad", x, graph.sizes(before + after), fill)


def _pad(graph: Graph, eqn: Any, x: str, fill: str) -> str:
    if any(interior for *_, interior in eqn.params["padding_config"]):
        raise unsupported("padding between elements")
    return _padded(graph, x, eqn.params["padding_config"], fill)


def _dot(graph: Graph, eqn: Any, left: str, right: str) -> str:
    summed, shared = eqn.params["dimension_numbers"]
    ranks = [len(_shape(variable)) for variable in eqn.invars]
    if ranks[1] == 2 and not shared[0] and tuple(map(tuple, summed)) == ((ranks[0] - 1,), (0,)):
        return graph.node("MatMul", left, right)
    letters = string.ascii_lowercase
    first, second = list(letters[: ranks[0]]), list(letters[ranks[0] : sum(ranks)])
    for own, other in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        second[other] = first[own]
    free = [letter for letter in first + second if (letter in first) != (letter in second)]
    result = [first[axis] for axis in shared[0]] + free
    equation = f"{''.join(first)},{''.join(second)}->{''.join(result)}"
    return graph.node("Einsum", left, right, equation=equation)


def _convolve(graph: Graph, eqn: Any, x: str, kernel: str) -> str:
    params, (inputs, kernels, outputs) = eqn.params, eqn.params["dimension_numbers"]
    if params["batch_group_count"] > 1 or set(params["lhs_dilation"]) != {1}:
        raise unsupported("a transposed convolution")
    result = graph.node(
        "Conv",
        _transpose(graph, x, inputs),
        _transpose(graph, kernel, kernels),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _transpose(graph, result, np.argsort(outputs).tolist())


def _pool(kind: str, fill: float) -> Rule:
    """A strided slice for each place in the window, which suits windows along any axes."""

    def rule(graph: Graph, eqn: Any, x: str) -> str:
        params, shape = eqn.params, _shape(eqn.outvars[0])
        if set(params["base_dilation"]) != {1}:
            raise unsupported("pooling over a dilated input")
        x = _padded(graph, x, params["padding"], graph.constant(fill, np.float32))
        for axis, width in enumerate(params["window_dimensions"]):
            stride, gap = params["window_strides"][axis], params["window_dilation"][axis]
            span = stride * (shape[axis] - 1) + 1
            starts = range(0, width * gap, gap)
            parts = (_cut(graph, x, [at], [at + span], [axis], [stride]) for at in starts)
            x = graph.node(kind, *parts)
        return x

    return rule


def _gather(graph: Graph, eqn: Any, x: str, indices: str) -> str:
    """Work out where in `x` each element of the result lies, and fetch it from there."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    whole, shape = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    picking = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    runs_along = {own: picking[theirs] for own, theirs in paired}
    sliced = sorted(set(range(len(whole))) - {*numbers.collapsed_slice_dims, *runs_along})
    runs_along |= zip(sliced, numbers.offset_dims, strict=True)

    flat, inside = graph.constant(0, np.int32), graph.constant(True, bool)
    for axis, size in enumerate(whole):
        flat = graph.node("Mul", flat, _scalar(graph, size))
        if axis in runs_along:
            steps = _count(graph, shape[runs_along[axis]])
            flat = graph.node("Add", flat, _placed(graph, steps, [runs_along[axis]], len(shape)))
        if axis in numbers.start_index_map:
            column = graph.constant(numbers.start_index_map.index(axis), np.int64)
            start = graph.node("Gather", indices, column, axis=-1)
            start = _placed(graph, start, picking, len(shape))
            kept = _clamped(graph, start, size - sizes[axis])
            flat = graph.node("Add", flat, kept)
            inside = graph.node("And", inside, graph.node("Equal", start, kept))
    places = graph.node("Expand", flat, graph.sizes(shape))
    result = graph.node("Gather", _shaped(graph, x, [-1]), places)
    if eqn.params["mode"] != GatherScatterMode.FILL_OR_DROP or _dtype(eqn) == np.bool_:
        return result
    return graph.node(
        "Where", inside, result, graph.constant(eqn.params["fill_value"], _dtype(eqn))
    )


RULES: dict[str, Rule] = {
    **{name: _same(kind) for name, kind in _SAME.items()},
    **{f"reduce_{name}": _reduce(kind) for name, kind in _REDUCTIONS.items()},
    "argmax": _arg("ArgMax"),
    "argmin": _arg("ArgMin"),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda g, eqn, low, x, high: g.node("Min", g.node("Max", x, low), high),
    "concatenate": lambda g, eqn, *parts: g.node("Concat", *parts, axis=eqn.params["dimension"]),
    "conv_general_dilated": _convolve,
    "convert_element_type": lambda g, eqn, x: g.cast(x, _dtype(eqn)),
    "cumsum": _cumsum,
    "dim_as_value": lambda g, eqn: _scalar(g, eqn.params["dim"]),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda g, eqn, x: g.node("Sub", _one(g), g.node("Erf", x)),
    "expm1": lambda g, eqn, x: g.node("Sub", g.node("Exp", x), _one(g)),
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "is_finite": lambda g, eqn, x: g.node("Less", g.node("Abs", x), g.constant(np.inf, np.float32)),
    "log1p": lambda g, eqn, x: g.node("Log", g.node("Add", x, _one(g))),
    "ne": lambda g, eqn, *pair: g.node("Not", g.node("Equal", *pair)),
    "optimization_barrier": lambda g, eqn, *values: values,
    "pad": _pad,
    "reduce_window_max": _pool("Max", -np.inf),
    "reduce_window_min": _pool("Min", np.inf),
    "reduce_window_sum": _pool("Sum", 0),
    "rem": lambda g, eqn, *pair: g.node("Mod", *pair, fmod=1),
    "reshape": _reshape,
    "rev": _reverse,
    "round": _round,
    "rsqrt": lambda g, eqn, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda g, eqn, x: g.node("Mul", x, x),
    "squeeze": _reshape,
    "stack": _stack,
    "tile": lambda g, eqn, x: g.node("Tile", x, g.sizes(eqn.params["reps"])),
    "transpose": lambda g, eqn, x: _transpose(g, x, eqn.params["permutation"]),
    "unstack": _split,
}
