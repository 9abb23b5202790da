"""Take what was compiled along when a model, or one region's callable, is pickled or copied.

Pickles name ``rebuild_callable``, and hold the arguments of ``unpacked``. Both stay as they are.
"""

from __future__ import annotations

import copy
import copyreg
import io
import pickle
import sys
import types
from typing import Any

from torchquilt.artifact.loading import restore
from torchquilt.artifact.lowerings import load_native, native_data
from torchquilt.artifact.model import module_in, pickled, unpickled
from torchquilt.artifact.pickles import UNPICKLABLE
from torchquilt.artifact.programs import AGAIN, lone_region_data, program_from
from torchquilt.artifact.saving import write
from torchquilt.artifact.script import MAIN
from torchquilt.artifact.sources import provenance_of
from torchquilt.artifact.values import Decoder, Encoder, Table
from torchquilt.errors import ArtifactError, QuiltError
from torchquilt.front.backend import Backend
from torchquilt.front.dispatch import Dispatcher
from torchquilt.front.tracer import Tracer
from torchquilt.guards import libraries
from torchquilt.regions.scope import log
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.runners.replay import RegionReplayer
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage
from torchquilt.views.observers import observers


def packed(dispatcher: Dispatcher) -> tuple[Any, Any, dict[str, Any]]:
    """The arguments for ``unpacked``. A module goes through the caller's pickler, as any would."""
    tracer = dispatcher.tracer
    model, script = tracer.model, provenance_of(tracer).script
    pipeline: Any = tracer.backend.pipeline
    if module_in(model) is None or script is not sys.modules[MAIN]:
        model = _whole(model, script)
    try:
        pickle.dumps(pipeline)
    except UNPICKLABLE:
        pipeline = _whole(pipeline, script)
    return model, pipeline, _carried(dispatcher)


def deep_copy(dispatcher: Dispatcher, memo: dict[int, Any]) -> Dispatcher:
    """A copy that has its own weights and its own captures."""
    tracer = dispatcher.tracer
    model, pipeline = copy.deepcopy((tracer.model, tracer.backend.pipeline), memo)
    return unpacked(model, pipeline, _carried(dispatcher), provenance_of(tracer).script)


def _whole(value: Any, script: types.ModuleType) -> tuple[Any, ...]:
    """``value`` with the lambdas and local classes in it, which ``pickle`` would refuse."""
    data, tensors, needs = pickled(value, script)
    return data, tensors.by_key, needs


def _carried(dispatcher: Dispatcher) -> dict[str, Any]:
    """A copy can always trace again, so it takes compiled code only with all of its guards."""
    tracer, file, code = dispatcher.tracer, io.BytesIO(), None
    if tracer.frames:
        try:
            manifest = write(dispatcher, file, weights=False)
        except QuiltError as error:
            log.info("a copy of the model will be traced again: %s", error)
        else:
            code = None if manifest["unstored_guards"] else file.getvalue()
    return {"options": tracer.options, "artifact": code, "sealed": tracer.sealed}


def unpacked(
    model: Any, pipeline: Any, carried: dict[str, Any], script: types.ModuleType | None = None
) -> Dispatcher:
    """Undoes ``packed``."""
    if isinstance(model, tuple):
        model, script = unpickled(*model)
    if isinstance(pipeline, tuple):
        pipeline = unpickled(*pipeline)[0]
    # A module that holds its own compiled method is still empty while that is being copied.
    if (module := module_in(model)) is not None and not vars(module):
        return _untraced(model, pipeline, carried)
    libraries.register(module)
    if carried["artifact"] is not None:
        try:
            dispatcher, reason = restore(
                carried["artifact"], model, strict=False, pipeline=pipeline, script=script
            )
        except ArtifactError as error:
            reason = str(error)
        if reason is None:
            dispatcher.tracer.sealed = carried["sealed"]
            return dispatcher
        log.info("a copy of the model will be traced again: %s", reason)
    return _untraced(model, pipeline, carried)


def _untraced(model: Any, pipeline: Pipeline, carried: dict[str, Any]) -> Dispatcher:
    return Dispatcher(Tracer(model, Backend(pipeline, observers(None)), **carried["options"]))


def reduce_callable(replayer: RegionReplayer) -> tuple[Any, ...]:
    """A region's callable as its graph, its code and its runner. It captures again by itself."""
    scope, encode, code = replayer.model.scope, Encoder(sys.modules[MAIN]), Table()
    program = lone_region_data(replayer.region, replayer.__wrapped__, encode, code)
    compilers = [each for each in scope.state.get("pipeline", ()) if each.stage is Stage.COMPILE]
    again = program["regions"][0]["callable"] == AGAIN
    pipeline = Pipeline([*compilers * again, replayer.model.runner])
    return rebuild_callable, (program, native_data(code, scope), encode.tensors.by_key, pipeline)


def rebuild_callable(data: Any, native: Any, tensors: Any, pipeline: Pipeline) -> Any:
    """Undoes ``reduce_callable``."""
    decode, scope = Decoder(tensors, sys.modules[MAIN]), Backend(pipeline, observers(None)).scope
    program = program_from(data, decode, load_native(native), scope, pipeline)
    scope.programs[program.name] = pipeline.run_stages(program, Stage.WRAP)
    scope.state[ModelCaptures].names_checked = True  # static= may name inputs of other regions
    return program.steps[0].callable


# A region's callable is pickled in the artifact's terms, which its own layer cannot import.
copyreg.pickle(RegionReplayer, reduce_callable)
