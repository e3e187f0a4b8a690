"""Two nodes that serve ResNet-50. Start each with `offramp node nodes:NAME`."""

from classifier import classify, load

import offramp

rack = offramp.Node(name="rack", cores=2, setup=load)
rack.service(classify)

shelf = offramp.Node(name="shelf", setup=load)
shelf.service(classify)
