"""Parse a formula into steps for a stack machine. Its text is never run as Python."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from osculate.formula.shapes import RANGES
from osculate.problems.inputs import suggestion

MOST_CHARACTERS, MOST_DEPTH = 4000, 50


def _as_number(relation: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda left, right: relation(left, right) * 1.0  # NumPy's booleans add as "or".


def _where(condition: Any, yes: Any, no: Any) -> Any:
    return np.where(condition != 0, yes, no)


_NUMPY = "exp expm1 log log2 log10 log1p sqrt cbrt abs sign floor ceil sin cos tan sinh cosh tanh"
_INVERTED = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_SPECIAL = "erf erfc erfcx gamma gammaln expit j0 j1"
# Each function, and its number of arguments. None is SciPy's, which is imported at first use.
FUNCTIONS: dict[str, tuple[Callable[..., Any] | None, int]] = {
    **{name: (getattr(np, name), 1) for name in _NUMPY.split()},
    **{arc + name: (getattr(np, f"arc{name}"), 1) for name in _INVERTED for arc in ("a", "arc")},
    **dict.fromkeys(_SPECIAL.split(), (None, 1)),
    "ln": (np.log, 1),
    "atan2": (np.arctan2, 2),
    "hypot": (np.hypot, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "pow": (np.power, 2),
    "where": (_where, 3),
    **{shape.__name__: (shape, len(ranges)) for shape, ranges in RANGES.items()},
}
_RELATIONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
# Each operator, and how tightly it binds. A sign binds less than a power: -x^2 is -(x^2).
COMPARISON, SIGN, POWER = 1, 4, 5
OPERATORS: dict[str, tuple[Callable[..., Any], int]] = {
    **{symbol: (_as_number(relation), COMPARISON) for symbol, relation in _RELATIONS.items()},
    "+": (np.add, 2),
    "-": (np.subtract, 2),
    "*": (np.multiply, 3),
    "/": (np.divide, 3),
    "^": (np.power, POWER),
    "**": (np.power, POWER),
}
TYPOGRAPHY = str.maketrans("−–×·", "--**")
TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<name>[^\W\d]\w*)
    | (?P<quoted>`[^`]+` | "[^"]+" | '[^']+')
    | (?P<symbol>\*\*|<=|>=|\S)""",
    re.VERBOSE,
)


class Name(NamedTuple):
    text: str
    quoted: bool
    raised: bool  # Whether it is the base of a power.


class Apply(NamedTuple):
    function: Callable[..., Any]
    arguments: int


Steps = list[float | Name | Apply]


def normalized(name: str) -> str:
    """An accent may be one character or two, depending on the program that wrote it."""
    return unicodedata.normalize("NFC", name).strip()


def names_in(steps: Steps) -> list[str]:
    return list(dict.fromkeys(step.text for step in steps if isinstance(step, Name)))


def constants_in(steps: Steps) -> dict[str, float]:
    """`e` is Euler's number only if every use raises it to a power: it is a common parameter."""
    uses = [step.raised for step in steps if isinstance(step, Name) and step.text == "e"]
    return {"pi": math.pi, "π": math.pi} | ({"e": math.e} if all(uses) else {})


def operands(steps: Steps, end: int) -> list[Steps]:
    """Return the steps that compute each argument of the function at `steps[end]`."""
    call, found = steps[end], []
    for _ in range(call.arguments if isinstance(call, Apply) else 0):
        begin, missing = end, 1
        while missing:
            begin -= 1
            step = steps[begin]
            missing += step.arguments - 1 if isinstance(step, Apply) else -1
        found.append(steps[begin:end])
        end = begin
    return found[::-1]


def terms_of(steps: Steps) -> list[Steps]:
    """Return the terms of a sum, each with its sign."""
    terms, pending = [], [(steps, False)]
    while pending:
        steps, negated = pending.pop()
        if steps[-1] in (Apply(np.add, 2), Apply(np.subtract, 2)):
            left, right = operands(steps, len(steps) - 1)
            pending += [(right, negated != (steps[-1] == Apply(np.subtract, 2))), (left, negated)]
        else:
            terms.append([*steps, Apply(np.negative, 1)] if negated else steps)
    return terms


def as_function(
    steps: Steps, names: Sequence[str], constants: Mapping[str, Any]
) -> Callable[..., Any]:
    """Return the function that takes the values of `names`, in that order."""
    positions, numbers = {name: k for k, name in enumerate(names)}, list[Any]()
    calls: list[Any] = []  # A function, or None to push a value.
    counts = []  # The number of its arguments, or the position of the value.
    for step in steps:
        calls.append(step.function if isinstance(step, Apply) else None)
        if isinstance(step, Apply):
            counts.append(step.arguments)
        elif isinstance(step, Name) and step.text in positions:
            counts.append(positions[step.text])
        else:
            counts.append(len(names) + len(numbers))
            numbers.append(constants[step.text] if isinstance(step, Name) else step)
    return _stack_machine(tuple(calls), tuple(counts), tuple(numbers))


def _stack_machine(
    calls: tuple[Any, ...], counts: tuple[int, ...], numbers: tuple[Any, ...]
) -> Callable[..., Any]:
    """The closure holds only tuples, so that the tape sees that it is pure."""

    def function(*arguments: Any) -> Any:
        values, stack = arguments + numbers, []
        for call, k in zip(calls, counts, strict=True):
            if call is None:
                stack.append(values[k])
            else:
                stack[-k:] = (call(*stack[-k:]),)
        return stack[0]

    return function


def evaluate(steps: Steps, values: Mapping[str, Any]) -> Any:
    return as_function(steps, (), values)()


def parse(text: str) -> tuple[Steps, Steps]:
    """Return the two sides of `left ~ right`. The left is empty if there is no `~`."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(
            f"The formula has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}."
        )
    parser = _Parser(normalized(text))
    left, right = Steps(), parser.expression()
    if parser.accept("~") or parser.accept("="):
        left, right = right, parser.expression()
    if parser.kind != "end":
        raise parser.error("an operator such as *")
    return left, right


class _Parser:
    """Precedence climbing. `kind` and `token` describe what comes next."""

    def __init__(self, text: str) -> None:
        self.matches, self.depth = TOKEN.finditer(text), 0
        self.kind, self.token, self.place = "", "", 0
        self.advance()

    def advance(self) -> str:
        passed, match = self.token, next(self.matches, None)
        self.kind, self.token = (str(match.lastgroup), match[0]) if match else ("end", "")
        self.place = match.start() + 1 if match else 0
        if self.kind == "symbol":
            self.token = self.token.translate(TYPOGRAPHY)
        return passed

    def accept(self, symbol: str) -> bool:
        return self.token == symbol and bool(self.advance())

    def error(self, wanted: str) -> ValueError:
        found = f"has {self.token!r} at character {self.place}" if self.place else "ends"
        named = self.kind == "name" or self.token in (".", "[", "%")
        hint = " Put a column name with spaces or signs in `backquotes`." if named else ""
        return ValueError(f"The formula {found} where it needs {wanted}.{hint}")

    def expression(self, least: int = COMPARISON) -> Steps:
        self.depth += 1
        if self.depth > MOST_DEPTH:
            raise ValueError(f"The formula is nested more than {MOST_DEPTH} levels deep.")
        steps, compared = self.operand(), False
        while self.token in OPERATORS and OPERATORS[self.token][1] >= least:
            function, strength = OPERATORS[self.advance()]
            if compared and strength == COMPARISON:
                raise ValueError("Comparisons do not chain: write (a < x) * (x < b).")
            compared = strength == COMPARISON
            steps += self.expression(SIGN if strength == POWER else strength + 1)
            steps.append(Apply(function, 2))
        self.depth -= 1
        return steps

    def operand(self) -> Steps:
        if self.accept("-"):
            return [*self.expression(SIGN), Apply(np.negative, 1)]
        if self.accept("+"):
            return self.expression(SIGN)
        if self.accept("("):
            return self.closed(self.expression())
        if self.kind == "number":
            return [float(self.advance())]
        if self.kind == "quoted":
            return [Name(self.advance()[1:-1].strip(), True, False)]
        if self.kind != "name":
            raise self.error("a number, a name or a bracket")
        if not self.token.isidentifier():
            raise self.error("a plain name: write powers with ^")
        name = self.advance()
        if self.accept("("):
            return self.call(name)
        return [Name(name, False, self.token in ("^", "**"))]

    def closed(self, steps: Steps) -> Steps:
        if not self.accept(")"):
            raise self.error("an operator or a closing bracket")
        return steps

    def call(self, name: str) -> Steps:
        if name not in FUNCTIONS:
            raise ValueError(
                f"The formula calls {name!r}, which is no function. Write a product with *, and a "
                f"column name with brackets in `backquotes`.{suggestion(name, FUNCTIONS)}"
            )
        (function, needed), steps, given = FUNCTIONS[name], self.expression(), 1
        while self.accept(","):
            steps, given = steps + self.expression(), given + 1
        if given != needed:
            raise ValueError(f"{name} takes {needed} argument{'s' * (needed > 1)}, not {given}.")
        return self.closed([*steps, Apply(function or getattr(scipy.special, name), needed)])
