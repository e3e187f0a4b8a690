"""Reads the queue and the slots of the servers that expose them."""

from prometheus_client.parser import text_string_to_metric_families

from offramp_controller.core import limits
from offramp_controller.gateway.discovery.reader import Reader

# Summed over their labels. Triton's leaves out the requests that are running.
_GAUGES = (
    "nv_inference_pending_request_count",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "llamacpp:requests_processing",
    "llamacpp:requests_deferred",
)


def requests_in(metrics: bytes) -> int | None:
    """None if it has none of the gauges. Other lines, often thousands, are not parsed."""
    lines = metrics.decode(errors="replace").splitlines()
    wanted = "\n".join(line for line in lines if line.startswith(_GAUGES))
    try:
        values = [
            sample.value
            for family in text_string_to_metric_families(wanted)
            for sample in family.samples
            if sample.name in _GAUGES and 0 <= sample.value < 2**32
        ]
    except (ValueError, IndexError):
        return None
    return min(round(sum(values)), limits.TASKS_PER_NODE) if values else None


async def read_metrics(reader: Reader, url: str) -> int | None:
    status, body = await reader.read(url)
    return requests_in(body) if status == 200 else None


async def llama_requests(reader: Reader) -> int | None:
    """Without its --metrics flag, only those that are running."""
    if (requests := await read_metrics(reader, f"{reader.origin}/metrics")) is not None:
        return requests
    slots = await reader.optional_json("/slots")
    if not isinstance(slots, list):
        return None
    return sum(isinstance(slot, dict) and slot.get("is_processing") is True for slot in slots)


async def llama_slots(reader: Reader) -> int | None:
    properties = await reader.optional_json("/props")
    slots = properties.get("total_slots") if isinstance(properties, dict) else None
    return slots if type(slots) is int and 1 <= slots <= limits.CORES else None
