"""Three nodes with different services. Start each with `offramp node nodes:NAME`."""

from filters import denoise, edges

import offramp

rack = offramp.Node(name="rack", cores=2)
rack.service(denoise)
rack.service(edges)

shelf = offramp.Node(name="shelf")
shelf.service(denoise)

kiosk = offramp.Node(name="kiosk")
kiosk.service(edges)
