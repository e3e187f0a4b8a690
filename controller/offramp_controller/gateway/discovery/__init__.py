"""What the gateway finds out about model servers: their models, queues and slots."""

from offramp_controller.gateway.discovery.site import Discovery

__all__ = ["Discovery"]
