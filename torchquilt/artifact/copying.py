"""Take what was compiled along when a model, or one region's callable, is pickled or copied.

Pickles name the ``rebuild_`` functions, so they keep their names and arguments.
"""

from __future__ import annotations

import copy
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
from torchquilt.artifact.values import Decoder, Encoder, Table
from torchquilt.compiled import Compiled, compile
from torchquilt.errors import ArtifactError, QuiltError
from torchquilt.front.backend import Backend
from torchquilt.guards import libraries
from torchquilt.regions.scope import log
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.runners.replay import RegionReplayer
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage


def reduce_compiled(compiled: Compiled) -> tuple[Any, ...]:
    """What ``__reduce_ex__`` returns. A module goes through the caller's pickler, as any would."""
    model, script = compiled.original, compiled._signatures.script
    pipeline: Any = compiled.pipeline
    if module_in(model) is None or script is not sys.modules[MAIN]:
        model = _whole(model, script)
    try:
        pickle.dumps(pipeline)
    except UNPICKLABLE:
        pipeline = _whole(pipeline, script)
    # A replaced forward may lead back to ``compiled``, so it is state and not an argument.
    arguments = model, pipeline, _carried(compiled)
    return rebuild_compiled, arguments, compiled._quilt_forward, None, None, rebuild_forward


def rebuild_forward(compiled: Compiled, forward: Any) -> None:
    """Put back what had replaced ``compiled.forward``."""
    compiled.forward = forward


def copy_compiled(compiled: Compiled, memo: dict[int, Any]) -> Compiled:
    """A deep copy, which has its own weights and its own captures."""
    # The model may lead back to ``compiled``, as a hook that is one of its methods does.
    copied = memo[id(compiled)] = object.__new__(type(compiled))
    model, pipeline = copy.deepcopy((compiled.original, compiled.pipeline), memo)
    rebuilt = rebuild_compiled(model, pipeline, _carried(compiled), compiled._signatures.script)
    object.__setattr__(copied, "__dict__", vars(rebuilt))
    object.__setattr__(copied, "_quilt_dispatcher", rebuilt._dispatcher)
    object.__setattr__(copied, "_quilt_forward", None)
    rebuild_forward(copied, copy.deepcopy(compiled._quilt_forward, memo))
    return copied


def _whole(value: Any, script: types.ModuleType) -> tuple[Any, ...]:
    """``value`` with the lambdas and local classes in it, which ``pickle`` would refuse."""
    data, tensors, needs = pickled(value, script)
    return data, tensors.by_key, needs


def _carried(compiled: Compiled) -> dict[str, Any]:
    """A copy can always trace again, so it takes compiled code only with all of its guards."""
    dispatcher, file = compiled._dispatcher, io.BytesIO()
    tracer, code = dispatcher.tracer, None
    if tracer.frames:
        try:
            manifest = write(dispatcher, file, weights=False)
        except QuiltError as error:
            log.info("a copy of the model will be traced again: %s", error)
        else:
            code = None if manifest["unstored_guards"] else file.getvalue()
    options = {"dynamic": tracer.dynamic, "fullgraph": tracer.fullgraph}
    return {"options": options, "artifact": code, "sealed": tracer.sealed}


def rebuild_compiled(
    model: Any, pipeline: Any, carried: dict[str, Any], script: types.ModuleType | None = None
) -> Compiled:
    """Undoes ``reduce_compiled``."""
    if isinstance(model, tuple):
        model, script = unpickled(*model)
    if isinstance(pipeline, tuple):
        pipeline = unpickled(*pipeline)[0]
    libraries.register(module_in(model))
    if carried["artifact"] is not None:
        try:
            compiled, reason = restore(
                carried["artifact"], model, strict=False, pipeline=pipeline, script=script
            )
        except ArtifactError as error:
            reason = str(error)
        if reason is None:
            compiled._dispatcher.tracer.sealed = carried["sealed"]
            return compiled
        log.info("a copy of the model will be traced again: %s", reason)
    again: Compiled = compile(model, pipeline, **carried["options"])
    return again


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
    decode, scope = Decoder(tensors, sys.modules[MAIN]), Backend(pipeline).scope
    program = program_from(data, decode, load_native(native), scope, pipeline)
    scope.programs[program.name] = pipeline.run_stages(program, Stage.WRAP)
    scope.state[ModelCaptures].names_checked = True  # static= may name inputs of other regions
    return program.steps[0].callable
