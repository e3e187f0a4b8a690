# A gateway at http://127.0.0.1:8080 for your own servers, in place of the simulated site:
#   SITE=/path/to/folder docker compose -f compose.yaml -f gateway.yaml up --build
# The folder holds offramp.toml and any credentials, and user 10001 must be able to read them.
services:
  controller:
    build:
      args: { INSTALL: ./controller }
    command: >-
      serve --config /etc/offramp/offramp.toml --gateway 0.0.0.0:8080
      --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464 --insecure
      --state-dir /var/cache/offramp/state
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["${SITE:?give the whole path of the folder that holds offramp.toml}:/etc/offramp:ro"]
    extra_hosts: ["host.docker.internal:host-gateway"] # for servers on this host
    stop_grace_period: 20s

  harness:
    profiles: [simulated]
