"""The functions of `math` and `cmath`, and the built-in ones that would drop a stand-in."""

import builtins
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy

from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import RULES, StandIn, follows, open_tape
from osculate.tape.recording.traced import NUMBERS, Traced

# Each has the name of NumPy's function, but for those with a second name here.
SAME = "exp exp2 expm1 log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh"
ONLY_REAL = "fabs copysign fmod degrees radians isnan isinf isfinite"
RENAMED = {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
}
SPELLED = {
    "pow": np.power,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: np.sqrt(sum(side * side for side in sides)),
    "dist": lambda p, q: np.linalg.norm(np.subtract(p, q)),
    "fsum": np.sum,
    "prod": np.prod,
    "erf": lambda x: scipy.special.erf(x),
    "erfc": lambda x: scipy.special.erfc(x),
    "gamma": lambda x: scipy.special.gamma(x),
    "lgamma": lambda x: scipy.special.gammaln(x),
    "floor": lambda x: int(np.floor(x)),
    "ceil": lambda x: int(np.ceil(x)),
}


def _on_complex(function: Any, z: Any) -> Any:
    return function(z + 0j)


for _name in (*SAME.split(), *ONLY_REAL.split(), *RENAMED, *SPELLED):
    follows(f"math.{_name}", "general")(
        SPELLED.get(_name) or getattr(np, RENAMED.get(_name, _name))
    )
for _name in (*SAME.split(), "log"):
    follows(f"cmath.{_name}", "general")(partial(_on_complex, getattr(np, _name)))
follows("cmath.phase", "general")(np.angle)


def _extreme(builtin: Any, name: str, *args: Any, **options: Any) -> Any:
    """As a choice on the tape, and not a branch, it holds when the winner changes."""
    if options or not args:
        return builtin(*args, **options)
    items = list(args[0] if len(args) == 1 else args)
    tape = open_tape(items)
    if tape is None or not all(_is_number(tape, one) for one in items):
        return builtin(items)
    record = RULES[name].record
    return reduce(
        lambda a, b: record(a, b) if Traced in (type(a), type(b)) else builtin(a, b), items
    )


def _is_number(tape: Recorder, item: Any) -> bool:
    return type(item) in NUMBERS or (type(item) is Traced and item.tape is tape and not item.shape)


class _Converter(type):
    """The type of a class that acts as `float` or `complex` does, but lets a stand-in through."""

    real: type
    dtype: np.dtype[Any]

    def __call__(cls, *args: Any) -> Any:
        if not open_tape(args):
            return cls.real(*args)
        number = args[0] + 1j * args[1] if len(args) > 1 else args[0]
        if number.size != 1:
            raise Untraceable
        return (
            number.reshape(()).astype(cls.dtype)
            if number.ndim or number.dtype != cls.dtype
            else number
        )

    def __instancecheck__(cls, item: Any) -> bool:
        return is_instance(item, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def is_instance(item: Any, kinds: Any) -> bool:
    """A stand-in passes for what it stands for."""
    if isinstance(item, StandIn):
        item = np.empty(0, item.dtype) if item.ndim else item.dtype.type(0)
    return isinstance(item, kinds)


def _converter(real: type) -> type:
    return _Converter(real.__name__, (), {"real": real, "dtype": np.dtype(real)})


# What takes the place of each, by its identity.
REPLACED: dict[int, Any] = {
    **{id(kind): _converter(kind) for kind in (float, complex, np.float64)},
    id(builtins.isinstance): is_instance,
    id(builtins.max): partial(_extreme, max, "maximum"),
    id(builtins.min): partial(_extreme, min, "minimum"),
}
