# The `site` label on this release's metrics. Empty: the release's name.
site: ""

# The first daemon and its standbys. Each has a Service of its own, since nodes report to all.
daemons: 2

# An upgrade that would stop the only daemon that is up is refused, unless this is set.
allowOutage: false

# No image is published: build the Dockerfile, and push or import it.
image:
  repository: offramp
  tag: "" # empty: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's configuration, as TOML: --set-file config=offramp.toml
# The chart sets the addresses and the credentials, whatever this says.
config: |
  version = 1

# The names of Secrets that you create. Empty: NAME-tls, NAME-access and NAME-metrics.
secrets:
  tls: "" # tls.crt and tls.key; and ca.crt, for the ServiceMonitor
  access: "" # access.toml
  metrics: "" # token, an operator's, for the ServiceMonitor

# Serve with no TLS and no tokens, to anyone who can reach the pods.
insecure: false

# The HTTP gateway, as a second port of each daemon's Service. `config` lists its servers.
gateway:
  enabled: false
  port: 8080

service:
  type: ClusterIP # NodePort or LoadBalancer, for terminals and nodes outside the cluster
  port: 50051
  # For each daemon in turn, any of port, nodePort, gatewayPort, gatewayNodePort and annotations.
  # k3s's load balancer uses the hosts' own ports, so there each daemon needs others:
  # [{port: 50051}, {port: 50052, gatewayPort: 8081}]
  perDaemon: []

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {} # those that your Prometheus selects by
  serverName: "" # a name in the certificate. Empty: NAME-0

# Give each daemon a volume at /var/cache/offramp, so that its run times, drains and spending outlast
# its pod. Without one they outlast only a restart of its container. Choose at the install.
persistence:
  enabled: false
  size: 1Gi
  storageClass: ""

# There is no CPU limit, since throttling would delay decisions.
resources:
  requests: { cpu: 500m, memory: 512Mi }
  limits: { memory: 2Gi }

# For a bundle of your own, a decision log, or servers' credentials.
extraVolumes: []
extraVolumeMounts: []
extraEnv: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {} # empty: daemons prefer different hosts
