"""Make a closure the same function at every call within a step, despite dropout and batch norm."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

MAX_ROUNDING = 1e-2  # The share of a loss that rounding can change, even in half precision.


class Randomness:
    """The state of torch's default generators, on the CPU and on some devices."""

    def __init__(self, devices: set[torch.device]) -> None:
        self.devices, self.host_state = devices, torch.get_rng_state()
        self.device_states = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        torch.set_rng_state(self.host_state)
        for device, state in self.device_states.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Replay:
    """Every call draws the random numbers of the first, and starts from the same statistics.

    Running statistics take in only the calls that `keep` confirms, so a rejected trial, which
    may be far off or NaN, leaves no trace in them.
    """

    def __init__(self, closure: Callable[[], Any], parameters: Sequence[Tensor]) -> None:
        devices = {parameter.device for parameter in parameters}
        if torch.cuda.is_initialized():  # A part that is not trained may draw on another GPU.
            devices.update(torch.device("cuda", i) for i in range(torch.cuda.device_count()))
        self.closure, self.randomness = closure, Randomness(devices)
        self.statistics: dict[Tensor, Tensor] = {}  # Each buffer, with its confirmed value.
        self.calls, self.kind = 0, parameters[0].device.type
        self.autocast = torch.is_autocast_enabled(self.kind)
        self.afterward: Randomness | None = None

    def __call__(self) -> Any:
        # Before the first call too: cuDNN reseeds its recurrent dropout whenever a state is set.
        self.randomness.restore()
        self.undo()
        self.calls += 1
        with self._watching() if self.calls == 1 else nullcontext():
            return self._run(self.closure)

    def aside(self, closure: Callable[[], Any]) -> Any:
        """Call another closure, with random numbers of its own."""
        self.calls += 1
        with self._watching():
            result = self._run(closure)
        self.afterward = Randomness(self.randomness.devices)
        return result

    def _run(self, closure: Callable[[], Any]) -> Any:
        """Confine an autocast around the whole step to the closure, and to its current weights."""
        if not self.autocast:
            return closure()
        torch.set_autocast_enabled(self.kind, True)
        try:
            return closure()
        finally:
            torch.set_autocast_enabled(self.kind, False)
            torch.clear_autocast_cache()

    def finish(self) -> None:
        """End the step, with the generators past every number that was drawn."""
        torch.set_autocast_enabled(self.kind, self.autocast)
        self.undo()
        if self.afterward is not None:
            self.afterward.restore()

    @staticmethod
    def require_repeatable(value: float, change: float) -> None:
        """Refuse a closure whose second call changed its value by more than rounding could."""
        if abs(change) > MAX_ROUNDING * abs(value):
            raise ValueError(
                f"The closure gave {value:.6g} and then {value - change:.6g} for the same "
                "parameters. It is called several times in a step: choose the batch outside it, "
                "and draw random numbers from torch's default generator, which is replayed."
            )

    def keep(self) -> None:
        """Confirm what the last call did to the running statistics."""
        for buffer, saved in self.statistics.items():
            saved.copy_(buffer)

    def undo(self) -> None:
        for buffer, saved in self.statistics.items():
            buffer.data.copy_(saved)  # Through `data`, so that a graph that is kept stays valid.

    def _watching(self) -> Any:
        # An optimizer is given parameters, not modules, so it meets them only as they run.
        return register_module_forward_pre_hook(self._note)

    def _note(self, module: nn.Module, inputs: Any) -> None:
        if module.training and module.__dict__.get("track_running_stats"):
            for buffer in module.buffers(recurse=False):
                if buffer not in self.statistics:
                    self.statistics[buffer] = buffer.clone()
