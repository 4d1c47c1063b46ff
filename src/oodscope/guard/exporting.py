"""A guard and its model as one ONNX file, which is kept only if it agrees with `check`."""

import importlib
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from copy import deepcopy
from dataclasses import replace
from io import StringIO
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.export import Dim

from oodscope import progress, storage
from oodscope.arrays import Array, full_precision
from oodscope.data.items import Items
from oodscope.errors import OodscopeError
from oodscope.guard.findings import VERDICTS
from oodscope.guard.graph import RAW, Graph
from oodscope.guard.parity import require_parity
from oodscope.guard.traceable import TRANSLATIONS
from oodscope.models.borrowing import attributes_restored
from oodscope.models.extractor import Extractor
from oodscope.models.normalize import Normalize
from oodscope.models.observing import Observation
from oodscope.storage import Tensors

if TYPE_CHECKING:
    from onnx import ModelProto

    from oodscope.guard.guard import Guard

EXAMPLE_ROWS = 32
TRACED_ROWS = 3
OPSET = 18
SEGMENTS = "token_type_ids"  # for a single text mostly zeros, which models assume when they get none
OWN_PACKAGES = {"oodscope", "torch", "onnx", "onnx_ir", "onnxscript", "onnxruntime", *sys.stdlib_module_names}
LARGEST_FILE = 2**31 - 2**24  # bytes: protobuf's limit, less room for the graph


def export_onnx(guard: "Guard", path: storage.PathLike, examples: Any) -> None:
    if guard.scorer.reruns_model:
        raise OodscopeError(
            f"The `{guard.detector.name}` detector cannot be exported: it needs gradients or runs the model again, "
            "and an ONNX graph is one forward pass. Fit with another detector; the default always exports."
        )
    runtime = _runtime()
    with storage.replacing(path) as draft, torch.inference_mode(False), torch.no_grad(), full_precision():
        guard = _on_cpu(guard)
        with progress.shown(False):  # a bar over all the data would stop at the first batch
            seen, found = next(guard.stream(examples, batch_size=EXAMPLE_ROWS, what="example data"))
        extractor = None if seen.inputs is None or guard.attachment is None else guard.attachment.extractor()
        if extractor and any(isinstance(part, torch.jit.ScriptModule) for part in extractor.model.modules()):
            raise OodscopeError("A TorchScript model cannot be exported. Fit the guard on the original nn.Module.")
        rows, batch, alone = _graph_inputs(guard, seen, extractor)
        graph = Graph(guard.judge, extractor, guard.cut)
        progress.say("Tracing the model and the guard")
        with _refusing(guard):
            model = _traced(graph, batch, _free_axes(batch, extractor))
            _finish(model, guard)
            content = model.SerializeToString()
            options = runtime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
            session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
            for given, own in ((batch, rows), (alone, rows[:1])):
                outputs = session.run(None, {name: part.numpy() for name, part in given.items()})
                logits = guard.scorer.complete(seen.features[own]).logits
                require_parity(dict(zip(graph.outputs, outputs, strict=True)), found[own], logits, guard.judge)
        draft.write_bytes(content)


def _runtime() -> Any:
    try:
        return [importlib.import_module(name) for name in ("onnx", "onnxscript", "onnxruntime")][-1]
    except ImportError as error:
        raise OodscopeError(
            f'Exporting needs {error.name}. Install the extra, with pip install ".[onnx]" in the checkout.'
        ) from error


def _on_cpu(guard: "Guard") -> "Guard":
    """A copy, as the user's guard must not move. Its model is in float32, since ONNX Runtime lacks other kernels."""
    scorer = deepcopy(guard.scorer)
    scorer.to(torch.device("cpu"))
    return replace(guard, scorer=scorer, attachment=guard.attachment and guard.attachment.on_cpu())


def _graph_inputs(guard: "Guard", seen: Observation, extractor: Extractor | None) -> tuple[Array, Tensors, Tensors]:
    """Which examples are used, and these as the graph takes them: in one batch, and the first on its own."""
    valid = [row for row in range(len(seen)) if row not in seen.invalid]
    if not valid:
        raise OodscopeError(f"The first example {seen.invalid[0]}, and none near it is valid. Give ordinary inputs.")
    if extractor is not None and isinstance(seen.inputs, Items):
        adapter, encoded = extractor.adapter, extractor.adapter.rows_of(seen.inputs)
        if seen.inputs.kind == "text" and not any(row[SEGMENTS].any() for row in encoded if SEGMENTS in row):
            encoded = [{name: part for name, part in row.items() if name != SEGMENTS} for row in encoded]
        shapes = [[part.shape for part in row.values()] for row in encoded]
        rows = [row for row in valid if adapter.may_pad(encoded[row]) or shapes[row] == shapes[valid[0]]]
        rows += rows[-1:]  # so that even one example tries two batch sizes
        batch, alone = (adapter.stack([encoded[row] for row in part]) for part in (rows, rows[:1]))
        return np.array(rows), batch, alone
    rows = valid + valid[-1:]
    if isinstance(seen.inputs, torch.Tensor):
        parts = {RAW: seen.inputs.float() if seen.inputs.dtype == torch.bfloat16 else seen.inputs}
    else:
        given, scorer = seen.features.matrices(), guard.scorer
        derives_logits = scorer.head is not None and (scorer.own_head or seen.features.head is not None)
        parts = {
            name: given[name] for name in scorer.widths if name in given and not (name == "logits" and derives_logits)
        }
    batch = {name: part[rows].cpu() for name, part in parts.items()}
    return np.array(rows), batch, {name: part[:1] for name, part in batch.items()}


def _free_axes(batch: Tensors, extractor: Extractor | None) -> dict[str, dict[int, Any]]:
    """The batch axis, and each that varied in fitting, unless the model itself fixes it."""
    shape = (extractor and extractor.input_shape) or ()
    step = extractor and extractor.adapter.preprocess
    may_move = None in shape and step is not None and not isinstance(step, Normalize)
    free = [axis for axis, length in enumerate(shape, start=1) if length is None]
    return {
        name: {0: Dim.DYNAMIC} | {axis: Dim.AUTO for axis in range(1, part.ndim) if may_move or axis in free}
        for name, part in batch.items()
    }


def _traced(graph: Graph, batch: Tensors, free_axes: dict[str, dict[int, Any]]) -> "ModelProto":
    sample = {name: part[torch.arange(TRACED_ROWS) % len(part)] for name, part in batch.items()}
    graph(sample)  # whatever is computed on first use must be so from real tensors
    with _quiet(), ExitStack() as undo:
        for module in graph.borrowed_modules():
            undo.enter_context(attributes_restored(module))
        program = torch.onnx.export(
            graph.eval(),
            kwargs={"given": sample},
            input_names=list(sample),
            output_names=graph.outputs,
            dynamic_shapes={"given": free_axes},
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    weights = (each.const_value for each in program.model.graph.initializers.values())
    if sum(each.nbytes for each in weights if each is not None) > LARGEST_FILE:
        raise OodscopeError("The weights exceed the 2 GB of one ONNX file. Export a guard on stored features instead.")
    model: ModelProto = program.model_proto
    return model


def _finish(model: "ModelProto", guard: "Guard") -> None:
    """Name the free axes, say what the outputs mean, and drop the exporter's notes, which hold source paths."""
    graph = model.graph
    for value in (*graph.input, *graph.output):
        axes = value.type.tensor_type.shape.dim
        if not axes[0].dim_param:
            raise ValueError("Tracing fixed the batch size.")
        for index, axis in enumerate(axes):
            if axis.dim_param:
                axis.dim_param = "batch" if index == 0 else "length" if len(axes) == 2 else f"axis_{index}"
    del graph.value_info[:]
    _drop_notes(model)
    stated = {
        "verdicts": VERDICTS,
        "classes": guard.classes,
        "detector": guard.detector.name,
        "false_alarm": guard.false_alarm,
        "columns": guard.columns.inputs if guard.columns and guard.columns.holding == "numbers" else None,
        "model": guard.attachment and guard.attachment.hub_name,
    }
    for key, meaning in stated.items():
        if meaning is not None:
            model.metadata_props.add(key=key, value=json.dumps(meaning))


def _drop_notes(message: Any) -> None:
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _drop_notes(inner)


@contextmanager
def _refusing(guard: "Guard") -> Iterator[None]:
    """The exporter and the runtime raise errors of many kinds, with the cause several links down."""
    try:
        yield
    except Exception as error:
        if type(error) is OodscopeError:
            raise
        cause: BaseException = error
        while cause.__cause__ is not None and str(cause.__cause__).strip():
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n\n")[0][:400] + _place(cause)
        raise OodscopeError(
            f"Cannot export this guard, whose detector is `{guard.detector.name}`: {reason}\nThe model, its "
            "preprocessing and the detector must be tensor operations that ONNX has, with no branch on a tensor's "
            "values, no loop over its rows, and no size made a Python number, as by int(x.shape[0])."
        ) from error


def _place(error: BaseException) -> str:
    """The last line of the user's own code that led to the error."""
    places = [
        f"\nIt arose at line {line} of {frame.f_code.co_filename}."
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in OWN_PACKAGES
    ]
    return "".join(places[-1:])


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
