"""What the optimizers share: the parameters as one vector, settings, and saved state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from osculate.arrays.torch_layout import Layout
from osculate.problems.reasons import Reason
from osculate.torch.checks import NotFiniteError, require_number
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.status import FROZEN, Progress, Status

FORMAT_VERSION = 1
# Keys of a group that may differ from one group to the next.
PER_GROUP = ("lr", "bounds", "weight_decay")


class FlatOptimizer(Optimizer):
    """Steps all groups together. What it has learnt lasts while the same parameters are trained.

    `status` describes the last step.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any], distributed: Any) -> None:
        self._distributed = distributed
        self._attach(None)
        super().__init__(params, defaults)

    def _attach(self, saved: dict[str, Any] | None) -> None:
        """Start afresh, or from `saved`, at the next step."""
        self._saved = saved
        self._layout: Layout | None = None
        self._signature: list[Any] = []
        self.status, self._progress = Status(), Progress()
        self._forget()

    def _forget(self) -> None:
        """Drop what was learnt."""
        raise NotImplementedError

    def _remember(self) -> dict[str, Any]:
        """Return what was learnt, as tensors and plain values, under keys that never change."""
        raise NotImplementedError

    def _recall(self, memory: dict[str, Any], layout: Layout) -> None:
        """Take back what `_remember` returned."""
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuse bad settings."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group, first, name = self.param_groups[-1], self.param_groups[0], type(self).__name__
        try:
            if group.get("bounds") is not None and "bounds" not in self.defaults:
                raise ValueError(f"{name} takes no bounds: use LBFGS, BFGS or ConjugateGradient.")
            if group.get("weight_decay") and "weight_decay" not in self.defaults:
                raise ValueError(f"{name} takes no weight_decay: add the penalty to the loss.")
            for key in self.defaults:
                if key not in PER_GROUP and group[key] != first.get(key, group[key]):
                    raise ValueError(f"{name} steps all groups together, so `{key}` must agree.")
            self._check_group(group)
        except Exception:
            self.param_groups.pop()
            raise

    def _trained(self) -> list[tuple[dict[str, Any], Tensor]]:
        """Return each parameter that may move, once, with its group."""
        found = {
            parameter: group
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and parameter.numel() and group.get("lr", 1) != 0
        }
        return [(group, parameter) for parameter, group in found.items()]

    def _begin(self, closure: Callable[[], Any] | None) -> tuple[Layout | None, Ranks, Replay]:
        """Prepare a step. The layout is None if every parameter is frozen."""
        if not callable(closure):
            raise TypeError(
                f"{type(self).__name__}.step needs a closure, which it calls several times. "
                "Gradient scalers, such as Lightning's precision='16-mixed', pass none: train in "
                "float32 or float64."
            )
        ranks, parameters = Ranks(self._distributed), [p for _, p in self._trained()]
        if not parameters:
            self.status = Status(*FROZEN, calls=1)
            return None, ranks, Replay(closure, self._parameters())
        self.status = Status()
        signature = [(id(p), p.shape, p.dtype, p.device) for p in parameters]
        if signature != self._signature:
            layout, saved = Layout(parameters), self._saved
            ranks.require_equal(layout.read(layout.dtype))
            self._attach(None)
            if saved is not None and saved["trained"] == self._places(layout):
                self._recall(saved["memory"], layout)
                self._progress = Progress(saved.get("idle", 0))
            self._layout, self._signature = layout, signature
        assert self._layout is not None
        return self._layout, ranks, Replay(closure, parameters)

    @contextmanager
    def _stepping(self, replay: Replay) -> Iterator[None]:
        try:
            yield
        except NotFiniteError as error:
            self.status = Status(Reason.NOT_FINITE, str(error), calls=replay.calls)
            raise
        finally:
            replay.finish()

    def _decay_rates(self) -> list[float]:
        for group in self.param_groups:  # A schedule may have changed it.
            require_number(group, "weight_decay", 0)
        return [group["weight_decay"] for group, _ in self._trained()]

    def _places(self, layout: Layout) -> list[int]:
        trained = set(layout.tensors)
        return [i for i, parameter in enumerate(self._parameters()) if parameter in trained]

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _snapshot(self) -> dict[str, Any] | None:
        if self._layout is None:
            return _host_copy(self._saved)
        saved = {"trained": self._places(self._layout), "memory": _host_copy(self._remember())}
        return saved | {"idle": self._progress.idle}

    def _identity(self) -> dict[str, Any]:
        kind = next(c for c in type(self).__mro__ if c.__module__.startswith("osculate."))
        shapes = [list(parameter.shape) for parameter in self._parameters()]
        return {"version": FORMAT_VERSION, "optimizer": kind.__name__, "shapes": shapes}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which `torch.load` reads with `weights_only=True`."""
        # Under a key of its own, since torch casts whatever it finds under a parameter's.
        own = self._identity() | {"saved": self._snapshot()}
        return super().state_dict() | {"osculate": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own, name = state_dict.get("osculate"), type(self).__name__
        if not isinstance(own, dict):
            raise ValueError(f"This state was not saved by osculate's {name}.")
        for key, expected in self._identity().items():
            if own.get(key) != expected:
                raise ValueError(
                    f"The saved state has {key} {own.get(key)!r}, but {name} needs {expected!r}."
                )
        super().load_state_dict(state_dict)
        self._attach(_host_copy(own["saved"]))

    def __getstate__(self) -> dict[str, Any]:
        extras = {"_distributed": self._distributed, "_saved": self._snapshot()}
        return super().__getstate__() | extras

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups if "weight_decay" in self.defaults else ():
            group.setdefault("weight_decay", 0.0)  # States from before that setting lack it.
        self._attach(state.get("_saved"))


def _host_copy(value: Any) -> Any:
    """Copy plain containers, with their tensors on the CPU, where a second history has room."""
    if isinstance(value, dict):
        return {key: _host_copy(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_host_copy(part) for part in value]
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
