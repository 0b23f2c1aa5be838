"""`root`: the front door for a system of equations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from osculate.api.advice import with_advice
from osculate.api.constraints import Constraint
from osculate.api.foreign_inputs import with_arguments
from osculate.api.options import COMMON_OPTIONS, Options, checked_options, unchecked
from osculate.api.results import Result
from osculate.api.sourcing import Sources, Variables
from osculate.api.wrapping import is_wrapped, wrapped
from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import choice
from osculate.problems.reasons import Halt, Reason, interruption
from osculate.problems.sources import Budget, Source
from osculate.solvers.equations.models import MatrixFree
from osculate.solvers.equations.newton import Newton
from osculate.tape.function import NOT_SMOOTH, Untraceable

METHODS = (
    *("trust-region", "hybr", "lm", "krylov", "df-sane", "broyden1", "broyden2", "anderson"),
    *("linearmixing", "diagbroyden", "excitingmixing"),
)
WITHOUT_EFFECT = ("eps", "factor", "diag", "line_search", "gtol", "M", "eta_strategy", "sigma_eps")
OPTIONS = {
    **{name: COMMON_OPTIONS[name] for name in ("maxiter", "xtol", "ftol", "tol")},
    **dict.fromkeys(("xatol", "fatol"), COMMON_OPTIONS["tol"]),
    **dict.fromkeys(("maxfev", "nit"), COMMON_OPTIONS["maxiter"]),
    **dict.fromkeys(("band", "jac_sparsity", "jac_options", "col_deriv", "disp"), unchecked),
    **dict.fromkeys(("tol_norm", "fnorm", "sigma_0", *WITHOUT_EFFECT), unchecked),
}
# Newton's method lowers an exponential e-fold a step, so it needs 710 from the largest float.
MOST_ITERATIONS = 1000
LARGEST_DENSE = 2000  # Variables. Beyond, products cost less than a dense Jacobian and its factor.
# MINPACK's numbers where it has one, and negative ones for the other failures.
STATUS = {Reason.CONVERGED: 1, Reason.BUDGET: 2, Reason.INFEASIBLE: 4}


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    **keywords: Any,
) -> Result:
    """Find x with `fun(x, *args)` = 0. The arguments are those of SciPy's `root`.

    Parameters
    ----------
    x0 : array of any shape; torch tensors; or a JAX pytree
        The start. `fun` and the result see x in this form.
    method : str, optional
        Every name of SciPy's runs Newton's method in a trust region. With "krylov", a function
        that cannot be traced is differenced along directions, and no Jacobian is formed.
    jac : callable, True or str, optional
        The Jacobian (dense, sparse or an operator); True if `fun` returns it beside the value;
        or "2-point", "3-point" or "cs". By default `fun` is traced, or else differenced.
    tol : float, optional
        The relative step at which to stop. With none, the run goes on to full accuracy.
    callback : callable, optional
        Called as `callback(x, f)` after each iteration.
    options, **keywords
        Options, in either form; docs/constraints.md lists them.

    Returns
    -------
    Result
        `success` means a root. A least residual that is not zero gives `Reason.INFEASIBLE`.

    Examples
    --------
    >>> root(lambda x: [x @ x - 2, x[0] - x[1]], [3.0, 0.5]).x.round(9)
    array([1., 1.])
    """
    args = args if isinstance(args, tuple) else (args,)
    options = checked_options(options, keywords | {"tol": tol}, OPTIONS)
    name = METHODS[0] if method is None else choice(method, METHODS, "method")
    if has_aux or is_wrapped(fun, x0):
        given = {"fun": fun, "x0": x0, "args": args, "method": name, "jac": jac}
        return wrapped(root, given | {"callback": callback, "options": options}, has_aux)
    variables, budget = Variables.read(x0, None, True), Budget(options.get("maxfev") or math.inf)
    equations = _equations(with_arguments(fun, args, {}), jac, args, variables, options)
    tolerances = _tolerances(options, name)
    is_observed = callback is not None or tolerances
    observe = partial(_observe, variables, callback, tolerances) if is_observed else None
    limit = options.get("nit", options.get("maxiter"))
    limit = MOST_ITERATIONS if limit is None else limit
    halt, untraced, iterations, jacobians = None, None, 0, 0
    earlier: Newton | None = None
    with np.errstate(all="ignore"):
        for may_trace in (True, False):
            sources = Sources([equations], variables, budget, may_trace)
            run = Newton(_source(sources, name), variables.x, _preconditioner(options))
            if earlier:
                run.follow(earlier)
            halt = _finish(run, sources, limit - iterations, observe)
            iterations, jacobians = iterations + run.iterations, jacobians + run.jacobians
            untraced = untraced or sources.untraced()
            if halt:
                break
            untraced, earlier = untraced or NOT_SMOOTH, run
            variables.x = run.x if np.isfinite(run.values).all() else variables.x
    assert halt is not None
    result = Result(
        x=variables.export(run.x),
        fun=variables.array(run.values.copy()),
        success=halt.reason == Reason.CONVERGED,
        status=STATUS.get(halt.reason, -int(halt.reason)),
        reason=halt.reason,
        message=_message(halt),
        method=name,
        derivatives=run.source.name,
        untraced=untraced,
        nit=iterations,
        nfev=budget.spent,
        njev=jacobians,
    )
    if options.get("disp"):
        print(result)
    return result


def _equations(fun: Any, jac: Any, args: Any, variables: Variables, options: Options) -> Constraint:
    if not (jac is None or isinstance(jac, bool) or callable(jac)):
        jac = choice(jac, SCHEMES, "`jac`")
    jac = with_arguments(jac or None, args, {})
    if options.get("col_deriv") and callable(by_column := jac):
        jac = lambda x: np.transpose(by_column(x))  # noqa: E731
    elif options.get("col_deriv") and jac is True:
        both = fun
        fun = lambda x: ((pair := both(x))[0], np.transpose(pair[1]))  # noqa: E731
    sparsity, size = options.get("jac_sparsity"), len(variables.x)
    if "band" in options:
        offsets = range(-min(options["band"][0], size - 1), min(options["band"][1], size - 1) + 1)
        sparsity = scipy.sparse.diags_array(
            [1.0] * len(offsets), offsets=offsets, shape=(size, size)
        )
    return Constraint("`fun`", fun, variables.flat(jac), sparsity=sparsity)


def _source(sources: Sources, method: str) -> Source:
    (source,), (count,), size = sources.sources, sources.sizes, len(sources.variables.x)
    if not count:
        raise ValueError("`fun` returned no equations.")
    if source.is_dense and count == size and (method == "krylov" or size > LARGEST_DENSE):
        return MatrixFree(source)
    sources.require_room()
    return source


def _preconditioner(options: Options) -> Any:
    return options.get("jac_options", {}).get("inner_M")


def _finish(run: Newton, sources: Sources, limit: float, observe: Any) -> Halt | None:
    """Return None if a tape proved unfaithful."""
    halt: Halt | None
    try:
        halt = run.finish(limit, partial(observe, run) if observe else None)
    except Halt as early:
        halt = early
    except KeyboardInterrupt:
        halt = interruption()
    except Untraceable:
        halt = None
    if halt and halt.reason not in (Reason.CONVERGED, Reason.STOPPED):
        run.retreat()
    if sources.has_tape:
        run.values, halt = sources.confirm(run.x, run.values, halt)
    return halt


def _tolerances(options: Options, method: str) -> Options:
    """In MINPACK's methods `ftol` is about a sum of squares, and says nothing of a root."""
    given: Options = {
        name: options[name] for name in ("xtol", "xatol", "ftol", "fatol") if name in options
    }
    if method == "lm":
        given.pop("ftol", None)
    if "tol" in options:
        given.setdefault("ftol" if method == "df-sane" else "xtol", options["tol"])
    norm = options.get("tol_norm") or options.get("fnorm") or NUMPY.largest
    return given and given | {"norm": norm}


def _observe(
    variables: Variables, callback: Any, given: Options, run: Newton, move: Array, is_decisive: bool
) -> Halt | None:
    """As in SciPy, all the tolerances must hold. Only a decisive step measures the error."""
    if callback is not None:
        try:
            callback(variables.export(run.x), variables.array(run.values.copy()))
        except StopIteration:
            return Halt(Reason.STOPPED, "`callback` raised `StopIteration`.")
    if not given:
        return None
    norm = given["norm"]
    step = norm(move) if is_decisive else math.inf
    measures = {"xatol": step, "xtol": step / np.float64(norm(run.x)), "fatol": norm(run.values)}
    measures["ftol"] = measures["fatol"] / np.float64(norm(run.way.first_values))
    if all(measure <= given.get(name, math.inf) for name, measure in measures.items()):
        return Halt(Reason.CONVERGED, "The given tolerances are met.")
    return None


def _message(halt: Halt) -> str:
    if halt.reason == Reason.INFEASIBLE:
        return f"{halt.message} If there is one, start nearer to it."
    return with_advice(halt.reason, halt.message, halt.has_advice)
