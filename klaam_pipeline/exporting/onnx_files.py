"""Tracing a forward pass to an ONNX file, and rounding that file's matrices to int8."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir
import torch
from onnxruntime.quantization import quantize_dynamic

from klaam_pipeline.exporting.graphs import Graph
from klaam_pipeline.modeling.families import encoder_config
from klaam_pipeline.run_layout import ONNX_NAME, ONNX_WEIGHTS_NAME

_OPSET = 20


def write_graph(graph: Graph, folder: Path, dtype: str, metadata: dict[str, str]) -> None:
    """Write the graph, with its weights in a file of their own, since one ONNX file holds at most 2 GB."""
    with _quietly():
        program = torch.onnx.export(
            graph.eval(),
            graph.example,
            input_names=list(graph.input_shapes),
            output_names=graph.output_names,
            dynamic_shapes=graph.input_shapes,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None, "the program is returned when no file is named"
    model = program.model
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    if dtype == "int8":
        model = _quantize(model, encoder_config(graph.model.config).hidden_size, folder)
    model.metadata_props.update(metadata)
    onnx_ir.save(model, folder / ONNX_NAME, external_data=ONNX_WEIGHTS_NAME)


def _quantize(model: onnx_ir.Model, hidden_size: int, scratch: Path) -> onnx_ir.Model:
    """Round the layers' matrices to int8. The narrower ones around them are quick, and would add error."""
    products = [
        node.name
        for node in model.graph
        if node.op_type == "MatMul" and _shortest_side(node.inputs[1]) >= hidden_size
    ]
    exact = scratch / "float32.onnx"
    rounded = scratch / "int8.onnx"
    onnx_ir.save(model, exact, external_data="float32.weights")
    with _quietly():
        quantize_dynamic(
            exact,
            rounded,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=products,
            per_channel=True,
            reduce_range=True,  # on x86 without VNNI, sums of full 8-bit products overflow
            use_external_data_format=True,
        )
    return onnx_ir.load(rounded)


def _shortest_side(weights: onnx_ir.Value | None) -> int:
    """Return the shortest side of a stored matrix, or 0 for a value that is computed."""
    if weights is None or weights.const_value is None:
        return 0
    return min(weights.const_value.shape.numpy())


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings. The result is checked against the model."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
