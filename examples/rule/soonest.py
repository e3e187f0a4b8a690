"""A rule: run each task where it would end soonest. Its name is `soonest:Soonest`."""

from offramp_controller.policies import Choice, View


class Soonest:
    def choose(self, view: View) -> Choice:
        best = view.options[view.options["delay_s"].argmin()]
        if view.local_allowed and view.task["local_delay_s"] < best["delay_s"]:
            return Choice.local()
        return Choice.on(best["node"])
