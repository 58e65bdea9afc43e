"""A policy's program as an ONNX model."""

import json
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from jaxrl.core.errors import UserError
from jaxrl.policies.columns import BLANKS
from jaxrl.runs.export_program import Program
from jaxrl.runs.onnx_graph import Graph
from jaxrl.runs.onnx_rules import RULES

MAX_BYTES = 2 * 10**9  # a Protocol Buffers message can hold little more
_OPSET, _OPSET_WITH_TEXT = 18, 20
_OTHER_SPELLINGS = {"": (*BLANKS, "<na>", "nat"), "1": ("true", "yes"), "0": ("false", "no")}


def serialise(program: Program, description: dict[str, Any]) -> bytes:
    if sum(leaf.nbytes for leaf in jax.tree.leaves(program.policy)) > MAX_BYTES:
        raise UserError("The policy is over 2 GB, which one ONNX file cannot hold. Use .jax.")
    inputs, categories = program.inputs, program.categories
    traced, outputs = jax.make_jaxpr(program, return_shape=True)(inputs)
    graph = Graph(RULES, next(iter(inputs)))
    # JAX orders a dict's leaves by key.
    given = [_index(graph, n, categories[n]) if n in categories else n for n in sorted(inputs)]
    values = dict(
        zip(sorted(outputs), graph.call(traced, given, [True] * len(outputs)), strict=True)
    )
    texts = dict.fromkeys(categories, np.empty(0, object))
    finished = graph.finish(
        inputs | texts, {name: (values[name], outputs[name]) for name in values}
    )
    model = helper.make_model_gen_version(
        finished,
        opset_imports=[helper.make_opsetid("", _OPSET_WITH_TEXT if categories else _OPSET)],
        producer_name="jaxrl",
        producer_version=metadata.version("jaxrl"),
    )
    helper.set_model_props(model, {"jaxrl": json.dumps(description)})
    onnx.checker.check_model(model)
    return model.SerializeToString()


def runner(content: bytes) -> Callable[[dict[str, Any]], dict[str, Any]]:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _index(graph: Graph, texts: str, categories: tuple[str, ...]) -> str:
    """int32 `[B]`: the category that each text spells, or -1."""
    index = graph.constant(-1, np.int32)
    for place, category in enumerate(categories):
        found = graph.node("RegexFullMatch", texts, pattern=_spellings(category))
        index = graph.node("Where", found, graph.constant(place, np.int32), index)
    return index


def _spellings(category: str) -> str:
    """What `Columns` takes for this category: any case, outer spaces, and 7.0 or 007 for 7."""
    words = [_literal(word) for word in _OTHER_SPELLINGS.get(category, ())]
    if number := re.fullmatch(r"(-?)(\d+)", category):
        words.append(rf"{number[1]}0*{number[2]}(?:[.,]0*)?")
    else:
        words.append(_literal(category))
    return rf"(?i)[\s\pZ]*(?:{'|'.join(words)})[\s\pZ]*"


def _literal(text: str) -> str:
    """Categories are case-folded, which turns ß into ss. A pattern's `(?i)` does not."""
    parts = ("".join(rf"\x{{{ord(letter):x}}}" for letter in part) for part in text.split("ss"))
    return "(?:ss|ß)".join(parts)
