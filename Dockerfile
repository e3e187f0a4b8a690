# The daemon and the agent. --build-arg INSTALL=./client gives only the agent, and INSTALL=. adds
# the simulator and the harness, without torch.
FROM python:3.11-bookworm AS build
ARG INSTALL=./controller
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY controller controller
COPY sim_harness sim_harness
COPY trainer trainer
RUN python -m venv /opt/offramp \
    && REQUIRE_COMPILER=1 /opt/offramp/bin/pip install --no-cache-dir -c constraints.txt "$INSTALL"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/offramp offramp \
    && install -d -o offramp -g offramp /var/cache/offramp
COPY --from=build /opt/offramp /opt/offramp
ENV PATH=/opt/offramp/bin:$PATH
WORKDIR /srv/offramp
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051 8080 9464
ENTRYPOINT ["offramp"]
# It refuses to start on these addresses without TLS and tokens, or --insecure.
CMD ["serve", "--listen", "0.0.0.0:50051", "--metrics", "0.0.0.0:9464"]
