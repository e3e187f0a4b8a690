# A simulated site with its dashboards: docker compose up --build, then http://127.0.0.1:3000
# for Grafana, or http://127.0.0.1:9464/ui for the daemon's own page.
# Nothing here asks for a token or a password, so ports are published on loopback only.
name: offramp

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-offramp: &offramp
  <<: *confined
  build:
    context: ../..
    args: { INSTALL: . } # the full install, since both read a scenario
  init: true
  read_only: true
  tmpfs: [/tmp]

services:
  controller:
    <<: *offramp
    command: >-
      serve --scenario reference --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464 --insecure
      --state-dir /var/cache/offramp/simulated
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    volumes: ["state:/var/cache/offramp"]
    healthcheck:
      test: [CMD, offramp, status, --target, "127.0.0.1:50051"]
      interval: 15s
      timeout: 15s
      start_period: 30s

  # An hour of terminals and nodes, slowed to 100 tasks a second for a small host; then it starts again.
  harness:
    <<: *offramp
    command: >-
      replay --scenario reference --target controller:50051 --duration 144 --speed 0.04
      --metrics 0.0.0.0:9465 --insecure
    depends_on:
      controller: { condition: service_healthy }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/offramp.json
    volumes:
      - ./datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  prometheus:
  state:
