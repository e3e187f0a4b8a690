"""Says in plain words why a task was dropped."""

from offramp import words
from offramp.output import printable
from offramp_controller.core.enums import Outcome
from offramp_controller.service.ending import Ending, Split

_EARLY = 0.8  # of its deadline


def quoted(name: str) -> str:
    return f"“{printable(name)}”"


def refusal(reason: str, predicted_delay_s: float | None = None) -> str:
    return words.explain_refusal(reason, predicted_delay_s).removesuffix("; see `offramp status`")


def _place(ending: Ending) -> str:
    """Where it ended, or else where it last was. It is empty if it was nowhere."""
    if ending.is_local:
        return "its terminal"
    names = [ending.node] if ending.node else ending.given_up
    return quoted(names[-1]) if names else ""


def _why_refused(ending: Ending) -> str:
    assignment = ending.task.assignment
    if assignment and assignment.held and ending.refusal and not ending.report:
        return "It waited for a server's slot until it was refused, or its caller left."
    if assignment and assignment.held and ending.refusal == "late":
        return "It waited for a server's slot until it could no longer be on time."
    if assignment and ending.refusal:
        return f"It was refused, because {refusal(ending.refusal, assignment.predicted_delay_s)}."
    if place := _place(ending):
        return f"It was turned away by {place}."
    return "Its terminal found no place for it."


def _where_it_waited(ending: Ending, split: Split, place: str) -> str:
    assignment = ending.task.assignment
    places = ["for a server's slot"] if assignment and assignment.held else []
    if left := [quoted(name) for name in ending.given_up if quoted(name) != place]:
        places.append(f"at {left[-1]}, which it then left")
    if place and not (places and assignment and assignment.held):
        is_exact = split.transfer_s is not None or ending.is_local
        places.append(f"in the queue of {place}" + ("" if is_exact else ", or on the way there"))
    never = " It never began to run." if split.running_s == 0.0 else ""
    return f"waiting {', or '.join(places)}".rstrip() + f".{never}"


def _why_missed(ending: Ending) -> str:
    split, place = ending.split(), _place(ending)
    unknown_s = (ending.delay_s or 0.0) - split.known_s
    longest_s = max(unknown_s, *[part_s or 0.0 for part_s in split])
    if not longest_s or longest_s == unknown_s:
        if ending.node:
            return f"No answer came in time from {place}, which has not said how long it ran."
        where = f" on {place}" if place else ""
        return f"It was late{where}, and its terminal could not tell where the time went."
    if longest_s == split.running_s:
        part = f"running on {place}." if place else "running."
    elif longest_s == split.waiting_s:
        part = _where_it_waited(ending, split, place)
    elif longest_s == split.transfer_s:
        part = "sending its data."
    else:
        part = "asking the controller, which is busy or hard to reach."
    return f"Most of its time went on {part}"


def cause(ending: Ending) -> str:
    if ending.outcome is Outcome.REFUSED:
        return _why_refused(ending)
    if ending.outcome is Outcome.FAILED:
        where = f" on {place}" if (place := _place(ending)) else ""
        return f"It failed{where}. The caller's error says how."
    if ending.delay_s and ending.delay_s < _EARLY * ending.task.deadline_s:
        early = "It ended early, since its caller left or it could no longer be on time."
        return f"{early} {_why_missed(ending)}"
    return _why_missed(ending)
