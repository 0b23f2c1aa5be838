"""Arrays that hold more than numbers: masks and physical units, which `np.asarray` would drop."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array

BARE_TYPES = frozenset((float, int, bool, complex, np.float64, np.int64))  # No mask or unit.


class AnnotatedArray(np.ndarray):
    """The base of results that are arrays with attributes. What is computed from one is plain."""

    def __array_wrap__(self, array: Array, context: Any = None, scalar: bool = False) -> Any:
        return np.asarray(array)[()] if scalar else np.asarray(array)


def plain_array(value: Any, name: str) -> Array:
    """Return the numbers, with NaN where they are masked. Refuse units, unless they cancel."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | tuple):
        if not BARE_TYPES.issuperset(map(type, value)):
            value = [plain_array(part, name) for part in value]
        return np.asarray(value)
    if (quantity := _quantity_in(value)) is not None:
        value = _dimensionless(quantity, name)
    if is_masked_array(value):
        return np.asarray(value.astype(np.result_type(value.dtype, float)).filled(np.nan))
    return np.asarray(on_host(value))


def on_host(value: Any) -> Any:
    """NumPy cannot read a torch tensor that is on a device."""
    return value.cpu() if is_tensor(value) and not value.requires_grad else value


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "is_cuda")


def is_masked_array(value: Any) -> bool:
    return hasattr(type(value), "filled") and hasattr(value, "mask")


def has_units(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not BARE_TYPES.issuperset(map(type, value)) and any(map(has_units, value))
    return _quantity_in(value) is not None


def _quantity_in(value: Any) -> Any:
    """Return the quantity of astropy, Pint or unyt that `value` is or wraps, or None."""
    if hasattr(type(value), "dims"):  # xarray
        value = getattr(value, "data", None)
    elif hasattr(type(value), "array"):  # pandas
        value = getattr(value.array, "quantity", None)
    return value if hasattr(type(value), "to") and _unit_of(value) is not None else None


def _unit_of(quantity: Any) -> Any:
    return getattr(quantity, "unit", getattr(quantity, "units", None))


def _dimensionless(quantity: Any, name: str) -> Any:
    try:
        converted = quantity.to("")
    except Exception:  # Each library has an error of its own for this.
        raise UnitsError(
            f"`{name}` has units ({_unit_of(quantity)}), which would be lost. Give plain numbers, "
            "with the data, `sigma` and the model in the same unit: `.to_value(unit)` in astropy, "
            "or `.m_as(unit)` in Pint."
        ) from None
    mask = getattr(quantity, "mask", None)
    numbers = np.asarray(getattr(converted, "magnitude", converted))
    return numbers if mask is None else np.ma.array(numbers, mask=mask)


class UnitsError(ValueError):
    """A value has physical units, where only numbers can be used."""
