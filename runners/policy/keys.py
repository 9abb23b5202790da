"""What a call is looked up by, and how to say it in words."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchquilt.errors import QuiltError
from torchquilt.regions.region import Region
from torchquilt.runners.buffers.inputs import Key, key_reader
from torchquilt.runners.policy.plan import InputMode, Plan


class Keys:
    """Makes the keys of one region: its copied inputs' layouts, then its numbers.

    Static inputs are not in a key; each capture checks their addresses and layouts itself. That
    settles their alignment and aliasing too, and a buffer for a copied input is always aligned.
    """

    def __init__(self, region: Region, plan: Plan) -> None:
        self._region = region
        self._copied = plan.positions(InputMode.COPIED)
        self._numbers = plan.positions(InputMode.NUMBER)
        #: Gives the key of a call.
        self.of = key_reader(self._copied, self._numbers)

    def refuse_misfits(self, args: Sequence[Any]) -> None:
        """Raise if someone who calls the region by hand has not given it its inputs."""
        name, ports = self._region.name, self._region.inputs
        if len(args) != len(ports):
            raise QuiltError(
                f"{name} takes {len(ports)} inputs, not {len(args)}. Pass one for each of "
                "region.inputs; region.example_inputs() makes a set."
            )
        for port, value in zip(ports, args, strict=True):
            if port.is_tensor and not isinstance(value, Tensor):
                raise QuiltError(
                    f"The input {port.name} of {name} must be a tensor, not "
                    f"{type(value).__name__}. Pass the inputs in the order of region.inputs."
                )

    def describe(self, key: Key) -> str:
        """The inputs that ``key`` stands for."""
        return ", ".join(f"{name}: {text}" for name, text in self._texts(key))

    def change(self, before: Key, after: Key) -> str:
        """What differs between two keys. A tensor's change says more than its size's does."""
        pairs = zip(self._texts(before), self._texts(after), strict=True)
        changes = [f"{name} changed from {a} to {b}" for (name, a), (_, b) in pairs if a != b]
        return changes[0] if changes else "the strides or device of an input changed"

    def _texts(self, key: Key) -> list[tuple[str, str]]:
        ports, count = self._region.inputs, len(self._copied)
        texts = []
        for position, i in enumerate(self._copied):
            shape, strides, dtype, _ = key[position : 4 * count : count]
            text = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
            ordinary = list(strides) == sorted(strides, reverse=True) and 0 not in strides
            texts.append((ports[i].name, text if ordinary else f"{text} strides {strides}"))
        return texts + [(ports[i].name, key[4 * count + n]) for n, i in enumerate(self._numbers)]
