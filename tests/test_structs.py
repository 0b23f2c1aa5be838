"""A plain class gives the same numbers in a kernel as in Python."""

import numpy as np
import pytest

from osculate.compiled import cache
from osculate.compiled.kernels import kernel
from osculate.compiled.structs import CompiledClass
from osculate.solvers.squares.descent import Settings, pack_settings, unpack_settings


class Accumulator:
    total: float = 0.0

    def add(self, value: float) -> tuple[float, float]:
        self.total += value
        return self.total, value


class Counter:
    count: int = 0

    def tick(self) -> None:
        self.count += 1


class Mean(Counter):
    """It inherits a field and a method, holds an array and a part, and shares a method's name."""

    weights: np.ndarray
    part: Accumulator

    def add(self, value: float) -> float:
        total, _ = self.part.add(self.weights[self.count] * value)
        self.tick()
        return total / self.count


PART = CompiledClass(Accumulator, {tuple[float, float]: (0.0, 0.0)}, ("add",))
MEAN = CompiledClass(Mean, {np.ndarray: np.empty(0), Accumulator: PART}, ("add",))
mean_in = MEAN.view
WEIGHTS = np.array([1.0, 2.0, 3.0])


def add_to(state, weights, value):
    mean = mean_in(state)
    mean.weights = weights
    return mean.add(value)


@pytest.fixture(scope="module")
def add(tmp_path_factory):
    """The package's cache does not see edits to this file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "FOLDERS", (tmp_path_factory.mktemp("cache"),))
        yield kernel(add_to)


def test_the_compiled_class_agrees_with_its_source(add):
    plain, state = Mean(), MEAN.blank.copy()
    plain.weights, plain.part = WEIGHTS, Accumulator()
    means = [add(state, WEIGHTS, value) for value in (4, 1, 5)]
    assert means == [plain.add(value) for value in (4, 1, 5)] == [4.0, 3.0, 7.0]


def test_a_copy_of_the_state_is_an_object_of_its_own(add):
    state = MEAN.blank.copy()
    add(state, WEIGHTS, 4)
    other = state.copy()
    assert (add(other, WEIGHTS, 10), add(state, WEIGHTS, 1)) == (12.0, 3.0)


def test_each_setting_reaches_a_kernel_in_its_own_field():
    defaults = Settings()[:-1]
    settings = Settings(*(type(default)(k + 2) for k, default in enumerate(defaults)))
    assert unpack_settings(pack_settings(settings)) == settings
