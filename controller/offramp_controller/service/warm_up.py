"""Runs every kernel once, so that no caller waits for one to load or compile."""

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp_controller.core.controller import Controller
from offramp_controller.core.kernels import reconcile
from offramp_controller.core.policy import NamedPolicy
from offramp_controller.policies import named_rule
from offramp_controller.policies.rules import Rule
from offramp_controller.policies.runners import Runner
from offramp_controller.settings import Settings


def warm_up(policy: NamedPolicy) -> None:
    """Play a short story on a throwaway controller. A user's own policy never sees it."""
    if not isinstance(policy.policy, Rule | Runner):
        policy = named_rule(Rule("lookahead"))
    controller = Controller(Settings(placement="softmax", window_s=0.0), policy)
    spec = node_pb2.NodeSpec(name="node", services=[node_pb2.Offer(service="service")])
    incarnation = controller.register(spec, 0.0)
    keys = [task_pb2.TaskKey(terminal="terminal", task_id=task_id) for task_id in "abc"]
    for key in keys:
        request = terminal_pb2.DecideRequest(
            terminal=key.terminal,
            task_id=key.task_id,
            service="service",
            work_cycles=1e6,
            deadline_s=1.0,
            can_run_locally=False,
        )
        controller.decide(request, 0.0)
    on_time = task_pb2.OUTCOME_ON_TIME
    beat = node_pb2.HeartbeatRequest(node=spec, incarnation=incarnation, sequence=1)
    beat.held.add(key=keys[0], service="service", work_cycles=1e6, deadline_s=1.0)
    beat.ended.add(key=keys[1], service="service", work_cycles=1e6, outcome=on_time)
    controller.heartbeat(beat, 0.0)
    reports = terminal_pb2.Reports(sender="terminal")
    reports.reports.add(sequence=1, key=keys[2], service="service", outcome=on_time)
    controller.report(reports, 0.0)
    controller.tick(0.0)
    reconcile.unbook(controller.books.nodes.belief, 0, 0)
