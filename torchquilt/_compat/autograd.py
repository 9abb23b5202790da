"""AOTAutograd."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "PlainAOTInput": "torch._functorch._aot_autograd.descriptors:PlainAOTInput",
        "PlainAOTOutput": "torch._functorch._aot_autograd.descriptors:PlainAOTOutput",
        "SubclassGetAttrAOTInput": (
            "torch._functorch._aot_autograd.descriptors:SubclassGetAttrAOTInput"
        ),
        "aot_module_simplified": "torch._functorch.aot_autograd:aot_module_simplified",
        "TracingContext": "torch._guards:TracingContext",
        "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
        "config": "torch._functorch.config",
        "cse": "torch._functorch.compile_utils:fx_graph_cse",
        "graph_compile": "torch._functorch._aot_autograd.graph_compile",
        "inductor_config": "torch._inductor.config",
        "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
        "partitioners": "torch._functorch.partitioners",
        "tracing": "torch._guards:tracing",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
