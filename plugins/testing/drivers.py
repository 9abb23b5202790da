"""The promises that every ``GraphDriver`` makes, as tests that a driver's author inherits."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchquilt._compat.fields import version_of
from torchquilt.regions.region import AtenCallable
from torchquilt.runners.driver import GraphDriver, Recording


class DriverConformance:
    """Subclass it as ``TestMyDriver`` and set ``driver`` and ``device``; pytest finds the rest.

    Each promise is checked on ATen ops, as a region has them, and on a plain function, as a
    plugin's callable would be.
    """

    driver: ClassVar[Callable[[], GraphDriver]]
    device: ClassVar[str] = "cpu"

    def test_a_replay_computes_from_what_the_buffers_hold_now(self) -> None:
        def work(x: torch.Tensor, w: torch.Tensor) -> Sequence[Any]:
            return (x @ w).relu().sum(0), x.t() * 2

        for recording, args in self._recordings(work, self._random(), self._random()):
            for _ in range(3):
                args[0].copy_(self._random())
                recording.replay()
                assert_close(list(recording.outputs), list(work(*args)))

    def test_outputs_keep_their_addresses_and_are_overwritten(self) -> None:
        for recording, (x,) in self._recordings(lambda x: [x + 1], self._random()):
            recording.replay()
            held = recording.outputs[0]
            x.fill_(2)
            recording.replay()
            assert recording.outputs[0].data_ptr() == held.data_ptr()
            assert_close(held, torch.full_like(x, 3))

    def test_recording_writes_nothing_and_each_replay_writes_once(self) -> None:
        zeros = torch.zeros(4, 4, device=self.device)
        for recording, (x,) in self._recordings(lambda x: [x.add_(1) * 2], zeros):
            assert_close(x, zeros)
            recording.replay()
            recording.replay()
            assert_close(x, zeros + 2)
            assert_close(recording.outputs[0], zeros + 4)

    def test_a_replay_moves_no_version_counter(self) -> None:
        for recording, (x,) in self._recordings(lambda x: [x.add_(1) * 2], self._random()):
            before = version_of(x), version_of(recording.outputs[0])
            recording.replay()
            assert (version_of(x), version_of(recording.outputs[0])) == before

    def test_random_numbers_follow_the_seed_and_recording_draws_none(self) -> None:
        def work(x: torch.Tensor) -> Sequence[Any]:
            return [x + torch.rand_like(x)]

        x = self._random()
        for function in self._forms(work, [x]):
            driver = self._warm(function, [x])
            torch.manual_seed(1)
            expected = [work(x)[0] for _ in range(2)]
            torch.manual_seed(1)
            recording = self._record(driver, function, [x])
            for each in expected:
                recording.replay()
                assert_close(recording.outputs[0], each)

    def test_an_output_that_views_an_input_still_does(self) -> None:
        for recording, (x,) in self._recordings(lambda x: [x[1:].t(), x * 2], self._random()):
            recording.replay()
            assert recording.outputs[0].data_ptr() == x[1:].data_ptr()
            assert recording.outputs[0].stride() == x[1:].t().stride()

    def test_strided_inputs_and_scalars_work(self) -> None:
        def work(x: torch.Tensor, row: torch.Tensor, count: int) -> Sequence[Any]:
            return x * row + count, count

        x, row = self._random().t()[1:], self._random()[0].expand(3, 4)
        for function in self._forms(work, [x, row, 3]):
            recording = self._record(self._warm(function, [x, row, 3]), function, [x, row, 3])
            recording.replay()
            assert_close(list(recording.outputs), list(work(x, row, 3)))

    def test_addresses_are_frozen(self) -> None:
        x = self._random()
        function = self._forms(lambda x: [x * 2], [x])[0]
        recording = self._record(self._warm(function, [x]), function, [x])
        kept = x.detach()
        x.data = self._random()
        recording.replay()
        assert_close(recording.outputs[0], kept * 2)

    def test_recordings_in_one_pool_keep_their_outputs(self) -> None:
        def work(x: torch.Tensor) -> Sequence[Any]:
            return [((x @ x).tanh() @ x).sin()]

        inputs = [self._random(), torch.randn(32, 32, device=self.device)]
        functions = [self._forms(work, [x])[0] for x in inputs]
        driver = self._warm(functions[0], inputs[:1])
        driver.warm_up(functions[1], inputs[1:], self._device())
        pool = driver.new_pool(self._device())
        pairs = zip(functions, inputs, strict=True)
        recordings = [driver.record(f, [x], self._device(), pool) for f, x in pairs]
        for _ in range(2):
            for recording in recordings:
                recording.replay()
            for recording, x in zip(recordings, inputs, strict=True):
                assert_close(recording.outputs[0], work(x)[0], rtol=1e-4, atol=1e-4)

    def test_outputs_outlive_their_recording(self) -> None:
        for recording, (x,) in self._recordings(lambda x: [x + 1], self._random()):
            recording.replay()
            held = recording.outputs[0]
            assert recording.bytes >= 0
            recording.release()
            gc.collect(0)
            reusers = [torch.zeros_like(x) for _ in range(8)]
            assert_close(held, x + 1 + reusers[0])

    def test_a_failed_recording_leaves_the_driver_usable(self) -> None:
        def work(x: torch.Tensor) -> Sequence[Any]:
            if failing:
                raise ZeroDivisionError
            return [x + 1]

        x, failing = self._random(), False
        driver, failing = self._warm(work, [x]), True
        try:
            self._record(driver, work, [x]).replay()
        except ZeroDivisionError:
            failing = False
        assert not failing, "the callable's error was swallowed"
        assert not driver.is_capturing(self._device())
        recording = self._record(driver, work, [x])
        recording.replay()
        assert_close(recording.outputs[0], x + 1)

    def test_warming_up_runs_exactly_once(self) -> None:
        x = torch.zeros(4, device=self.device)
        (result,) = type(self).driver().warm_up(lambda x: [x.add_(1) * 2], [x], self._device())
        assert_close([x, result], [torch.ones_like(x), torch.full_like(x, 2)])

    def _device(self) -> torch.device:
        return torch.empty(0, device=self.device).device

    def _random(self) -> torch.Tensor:
        return torch.randn(4, 4, device=self.device)

    def _forms(self, work: Callable[..., Any], args: Sequence[Any]) -> list[Callable[..., Any]]:
        return [AtenCallable(make_fx(work, tracing_mode="fake")(*args)), work]

    def _warm(self, function: Callable[..., Any], args: Sequence[Any]) -> GraphDriver:
        driver = type(self).driver()
        spare = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        driver.warm_up(function, spare, self._device())
        return driver

    def _record(self, driver: GraphDriver, function: Any, args: Sequence[Any]) -> Recording:
        return driver.record(function, args, self._device(), driver.new_pool(self._device()))

    def _recordings(
        self, work: Callable[..., Any], *args: torch.Tensor
    ) -> list[tuple[Recording, list[torch.Tensor]]]:
        made = []
        for function in self._forms(work, args):
            own = [arg.clone() for arg in args]
            made.append((self._record(self._warm(function, own), function, own), own))
        return made
