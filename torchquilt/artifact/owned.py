"""The tensors that a graph's passes own, as JSON and back. Derived ones are made again."""

from typing import Any

from torchquilt.artifact.values import Decoder, Encoder, Table, Unstorable
from torchquilt.transforms.toolkit.derived.derivation import Derivation, Derived
from torchquilt.transforms.toolkit.derived.supply import Owned


def owned_data(owned: Owned, encode: Encoder) -> dict[str, Any]:
    """A derivation stands after those whose results it takes."""
    derivations, functions = Table(), Table()

    def source(each: int | Derived) -> Any:
        if isinstance(each, int):
            return each
        return [derivations.position(each.derivation, lambda: entry(each.derivation)), each.item]

    def entry(each: Derivation) -> dict[str, Any]:
        try:
            function = functions.position(each.function_key, lambda: encode(each.function))
        except Unstorable as error:
            raise Unstorable(f"in {each.name}, which {each.transform} derived, {error}") from error
        return {
            "function": function,
            "sources": list(map(source, each.sources)),
            "name": each.name,
            "transform": each.transform,
            "kinds": owned.kinds.get(each),
        }

    return {
        "tensors": [encode.pickled(tensor) for tensor in owned.tensors],
        "derived": list(map(source, owned.derived)),
        "derivations": derivations.entries,
        "functions": functions.entries,
        "also_read": owned.also_read,
        "differentiable": owned.differentiable,
    }


def owned_from(data: dict[str, Any], decode: Decoder) -> Owned:
    """Undoes ``owned_data``."""
    functions = decode(data["functions"])
    owned = Owned(also_read=data["also_read"], differentiable=data["differentiable"])
    made: list[Derivation] = []
    for entry in data["derivations"]:
        given = (s if isinstance(s, int) else Derived(made[s[0]], s[1]) for s in entry["sources"])
        function = functions[entry["function"]]
        made.append(Derivation(function, tuple(given), entry["name"], entry["transform"]))
        if entry["kinds"]:
            owned.kinds[made[-1]] = entry["kinds"]
    owned.tensors = list(map(decode.unpickled, data["tensors"]))
    owned.derived = [Derived(made[number], item) for number, item in data["derived"]]
    return owned
