"""What all stand-ins share: they send NumPy's calls to the rules, or else act as their numbers."""

import dis
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.obstacles import Untraceable, public_part
from osculate.tape.recording.recorder import CURRENT, Recorder

Options = dict[str, Any]
# How a rule extends to complex numbers and to entries under a mask, and what it is given:
#   elementwise  it works point by point;
#   linear       it is linear in its first argument;
#   joining      it is linear in all its arrays, and gets lists of them as they are;
#   bilinear     it is linear in each of its first two;
#   general      it takes any stand-in as it is;
#   creating     the same, and it gets the recorder first, even if no argument is a stand-in.
Kind = Literal["real", "elementwise", "linear", "joining", "bilinear", "general", "creating"]


class Rule(NamedTuple):
    record: Callable[..., Any]
    kind: Kind
    name: str


RULES: dict[str, Rule] = {}  # By a ufunc's name, or by the full name of any other function.
_found: dict[Any, Rule] = {}
SEQUENCES = (list, tuple)
MASKS_AND_UNITS = ("filled", "unit", "units")  # What marks an array that is more than its numbers.
NO_OPTIONS: Options = {}
PLAIN = frozenset((float, int, bool, str, type(None), np.float64, np.int64, slice))
REMAINDER = next(  # The bytecode of `a % b`.
    bytes((step.opcode, step.arg or 0))
    for step in dis.get_instructions(lambda a, b: a % b)
    if step.argrepr == "%"
)
MEASURES = {np.shape: "shape", np.ndim: "ndim"}


def follows(names: str, kind: Kind = "real") -> Callable[[Any], Any]:
    """Return a decorator that makes a function the rule for these names, parted by spaces."""

    def register(record: Any) -> Any:
        RULES.update({name: Rule(record, kind, name) for name in names.split()})
        return record

    return register


def rule_for(function: Any) -> Rule | None:
    """Only a function that has a rule is remembered: any other may be part of a user's object."""
    if (rule := _found.get(function)) is None and (rule := RULES.get(name_of(function))):
        _found[function] = rule
    return rule


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    if isinstance(function, np.ufunc):
        return function.__name__
    return f"{public_part(getattr(function, '__module__', None) or '')}.{function.__name__}"


def follow(
    function: Any, args: Any, options: Options = NO_OPTIONS, rule: Rule | None = None
) -> Any:
    """Record a call if there is a rule for it. Otherwise make it with numbers."""
    rule, cause = rule or rule_for(function), ""
    tape = open_tape(args) or (open_tape(options.values()) if options else None)
    if rule is not None and rule.kind == "creating":
        tape = tape or CURRENT.get()
    if rule is not None and tape is not None and tape.is_open:
        try:
            return _record(tape, function, rule, args, options)
        except Exception as error:  # A fault of the caller's own shows again below.
            cause = str(error) if isinstance(error, Untraceable) else ""
    what = f"`{rule.name if rule else name_of(function)}`{' used in this way' if rule else ''}"
    options = {key: numbers(value, what, cause) for key, value in options.items()}
    return function(*numbers(tuple(args), what, cause), **options)


def _record(tape: Recorder, function: Any, rule: Rule, args: Any, options: Options) -> Any:
    if rule.kind == "creating":
        return rule.record(tape, *args, **options)
    if _are_real(tape, args) and (not options or _are_real(tape, options.values())):
        return rule.record(*args, **options)
    if rule.kind != "joining":
        args = [operand(tape, one) if _holds_numbers(one) else one for one in args]
    options = {k: operand(tape, v) if open_tape((v,)) else v for k, v in options.items()}
    if rule.kind != "general":
        for extension in EXTENSIONS:
            if (result := extension(function, rule, args, options)) is not NotImplemented:
                return result
    return rule.record(*args, **options)


def _are_real(tape: Recorder, items: Iterable[Any]) -> bool:
    """Say whether a rule can take these just as they are."""
    for item in items:
        kind = type(item)
        if kind in REAL_STAND_INS:
            if item.tape is not tape:
                return False
        elif kind is np.ndarray:
            if item.dtype.kind not in "fib" or not item.ndim:
                return False
        elif kind not in PLAIN and not (kind is tuple and PLAIN.issuperset(map(type, item))):
            return False
    return True


REAL_STAND_INS: set[type] = set()
# Each takes a call whose arguments a rule cannot, and makes calls that it can.
EXTENSIONS: list[Callable[[Any, Rule, Any, Options], Any]] = []


def _holds_numbers(item: Any) -> bool:
    """A tuple of plain numbers is more often a shape or some axes."""
    if type(item) is tuple:
        return open_tape(item) is not None
    return type(item) is list or hasattr(item, "__array__")


def open_tape(items: Iterable[Any]) -> Recorder | None:
    for item in items:
        if isinstance(item, StandIn):
            if item.tape.is_open:
                return item.tape
        elif type(item) in SEQUENCES and (tape := open_tape(item)):
            return tape
    return None


def operand(tape: Recorder, item: Any) -> Any:
    """Return a stand-in of this tape, a number, or a plain array."""
    if isinstance(item, StandIn):
        return item if item.tape is tape else item.numbers("a solve within a solve")
    if isinstance(item, float | int | complex):
        return item
    if type(item) in SEQUENCES and open_tape(item):
        return RULES["numpy.stack"].record([operand(tape, one) for one in item], stacks_all=True)
    if hasattr(item, "tocoo"):  # A sparse matrix.
        return item
    if type(item) is not np.ndarray and any(hasattr(type(item), one) for one in MASKS_AND_UNITS):
        raise Untraceable("The tape cannot follow masked arrays, or quantities with units.")
    array = np.asarray(item)
    if array.dtype.kind == "O" and open_tape(array.flat):
        return operand(tape, array.tolist())
    return array if array.ndim else array[()]


def numbers(item: Any, what: str, cause: str = "") -> Any:
    """Return the item with numbers in place of its stand-ins."""
    if isinstance(item, StandIn):
        return item.numbers(what, cause)
    if type(item) in SEQUENCES:
        return type(item)(numbers(one, what, cause) for one in item)
    return item


def _operators(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    def in_place(self: "StandIn", other: Any) -> Any:
        return self.updated(follow(ufunc, (self, other)))

    return (
        lambda self, other: follow(ufunc, (self, other)),
        lambda self, other: follow(ufunc, (other, self)),
        in_place,
    )


class StandIn:
    """A number or an array that depends on the variables. After the call, it is just its value."""

    tape: Recorder
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    __array_priority__ = __pandas_priority__ = 10_000  # A column times a stand-in comes here.

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lt__, __gt__, _ = _operators(np.less)
    __le__, __ge__, _ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]

    def value(self) -> Any:
        """Return the value where the function was called. It tells the tape nothing."""
        raise NotImplementedError

    def numbers(self, what: str, cause: str = "") -> Any:
        """Return the value to something that the tape cannot follow."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotImplementedError

    def updated(self, result: Any) -> Any:
        """End an operation in place: a number is replaced, but an array itself changes."""
        if not self.ndim:
            return result
        self[...] = result
        return self if self.tape.is_open else self.value()

    def __neg__(self) -> Any:
        return self * -1.0

    def __pos__(self) -> Any:
        return np.copy(self)

    def __abs__(self) -> Any:
        return follow(np.absolute, (self,))

    def __invert__(self) -> Any:
        return follow(np.invert, (self,))

    def __round__(self, digits: int | None = None) -> Any:
        return int(np.rint(self)) if digits is None else np.round(self, digits)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if "out" not in options or ufunc.nout > 1:
            return follow(function, inputs, options)
        (out,), where = options.pop("out"), options.pop("where", True)
        result = follow(function, inputs, options)
        return written_to(out, result if where is True else np.where(where, result, out))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Options) -> Any:
        if function in MEASURES and args:
            return getattr(self, MEASURES[function])
        out = options.pop("out", None)
        result = follow(function, args, options)
        return result if out is None else written_to(out, result)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        caller = sys._getframe(1).f_code
        if caller.co_name == "_matmul_dispatch" and self.tape.is_open:
            return np.fromiter([self], object).reshape(())  # Then scipy.sparse leaves `@` to us.
        return np.array(self.numbers("its conversion to a plain array"), dtype, copy=copy or None)

    def __float__(self) -> float:
        caller = sys._getframe(1)
        if caller.f_code.co_code.startswith(REMAINDER, caller.f_lasti):  # It is for `text % self`.
            return float(self.value())
        return float(self.numbers("its conversion to a plain number"))

    def __complex__(self) -> complex:
        return complex(self.numbers("its conversion to a plain number"))

    def __bool__(self) -> bool:
        return bool(np.asarray(self.astype(bool)))

    def __int__(self) -> int:
        return int(self.astype(int))

    def astype(self, dtype: Any, **options: Any) -> Any:
        return follow(np.astype, (self, dtype))

    def __hash__(self) -> int:
        return hash(self.value())

    def __format__(self, specification: str) -> str:
        return format(self.value(), specification)

    def __repr__(self) -> str:
        return repr(self.value())

    def __str__(self) -> str:
        return str(self.value())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.numbers("pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    def copy(self, order: str = "C") -> Any:
        return np.copy(self) if self.ndim else self

    __copy__ = to_numpy = __deepcopy__

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property
    def flat(self) -> Any:
        return np.ravel(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        return follow(np.reshape, (self, shape[0] if len(shape) == 1 else shape, order))

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def item(self, *index: Any) -> Any:
        return self[index] if len(index) > 1 else self.flat[index[0] if index else 0]

    def tolist(self) -> Any:
        return [one.tolist() for one in self] if self.ndim else self

    def view(self, *args: Any) -> Any:
        return follow(np.ndarray.view, (self, *args), rule=RULES["view"]) if args else self[...]

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)


def written_to(out: Any, result: Any) -> Any:
    """After `total += term` on a plain array, Python binds the name to what is returned."""
    if isinstance(out, StandIn):
        out[...] = result
        return out
    if not isinstance(result, StandIn) or out.base is not None:
        out[...] = numbers(result, "writing to a plain array")
        return out
    out[...] = result.value()
    result = result if result.shape == out.shape else np.broadcast_to(result, out.shape).copy()
    result.tape.overwritten.append((weakref.ref(out), result))
    return result


def _borrow(name: str) -> Any:
    """Return NumPy's function of this name as a method, or else the value's own attribute."""
    function = getattr(np, name, None)
    if callable(function) and callable(getattr(np.ndarray, name, None)):
        return lambda self, *args, **options: self.__array_function__(
            function, (), (self, *args), options
        )
    return property(lambda self: getattr(self.numbers(f"`.{name}`"), name))


for _name in (
    {*dir(np.ndarray), *dir(float)} - set(dir(StandIn)) - {"shape", "dtype", "real", "imag"}
):
    if not _name.startswith("_"):
        setattr(StandIn, _name, _borrow(_name))
