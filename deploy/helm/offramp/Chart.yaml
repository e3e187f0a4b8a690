apiVersion: v2
name: offramp
description: The Offramp controller of one edge site, with a standby
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
