"""The outcome log: a line of JSON for each task that has ended, with the split of its time."""

from offramp_controller.core.tasks.totals import OUTCOME_WORDS
from offramp_controller.service.ending import Ending
from offramp_controller.service.log_writer import LogWriter, epoch_time

FORMAT_VERSION = 1


def _rounded(span_s: float | None) -> float | None:
    return span_s and round(span_s, 6)


class OutcomeLog(LogWriter[Ending]):
    title = "outcome log"

    def patience_s(self, entry: Ending) -> float:
        return entry.patience_s if entry.run_s is None else 0.0

    def line(self, entry: Ending, origin_s: float) -> dict[str, object]:
        deciding_s, waiting_s, transfer_s, running_s = entry.split()
        return {
            "version": FORMAT_VERSION,
            "time": epoch_time(entry.ended_s, origin_s),
            "request_id": entry.request_id,
            "terminal": entry.task.key.terminal,
            "service": entry.task.service,
            "outcome": OUTCOME_WORDS[entry.outcome],
            "node": entry.node or None,
            "given_up": entry.given_up,
            "refusal": entry.refusal,
            "is_step": entry.task.is_step,
            "delay_s": _rounded(entry.delay_s),
            "deciding_s": _rounded(deciding_s),
            "waiting_s": _rounded(waiting_s),
            "transfer_s": _rounded(transfer_s),
            "running_s": _rounded(running_s),
        }
