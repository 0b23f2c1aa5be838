"""What to try after each kind of failure."""

from osculate.problems.reasons import Reason

ADVICE = {
    Reason.BUDGET: "Raise the limit, or start again from the returned x.",
    Reason.STALLED: "The function may be noisy or have a kink here.",
    Reason.NOT_FINITE: "Add bounds that keep the variables where the function is defined.",
    Reason.UNBOUNDED: "Check the sign of the function, or add bounds.",
    Reason.BAD_GRADIENT: "osculate.check_derivatives names the wrong entries.",
    Reason.PLATEAU: "Start somewhere else, where every variable has an effect.",
    Reason.INFEASIBLE: "If they can all hold, start nearer to where they do.",
}


def with_advice(reason: Reason, message: str, has_advice: bool) -> str:
    """Add the usual advice, unless the message has its own."""
    return message if has_advice or reason not in ADVICE else f"{message} {ADVICE[reason]}"
