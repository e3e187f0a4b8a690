// A terminal built from the proto alone: decide, run, report.
// Usage: node terminal.js SERVICE INPUT OUTPUT [CONTROLLER]
import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [service, input, output, target = "127.0.0.1:50051"] = process.argv.slice(2);
const { v1 } = grpc.loadPackageDefinition(
  loader.loadSync(["offramp/v1/terminal.proto", "offramp/v1/agent.proto"], {
    includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
    keepCase: true, enums: String, longs: String, defaults: true,
  }),
).offramp;

const deadline_s = 5, began = performance.now();
const elapsed_s = () => (performance.now() - began) / 1000;

function call(Service, address, method, request, timeout_s = deadline_s - elapsed_s()) {
  const options = { "grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": 2 ** 25 };
  const client = new Service(address, grpc.credentials.createInsecure(), options);
  return new Promise((resolve, reject) =>
    client[method](request, { deadline: Date.now() + timeout_s * 1000 }, (error, reply) =>
      error ? reject(error) : resolve(reply)),
  ).finally(() => client.close());
}

async function offload(payload) {
  const key = { terminal: "nodejs", task_id: randomUUID() };
  const decision = await call(v1.TerminalService, target, "Decide", {
    ...key, service, size_bytes: payload.length, deadline_s, can_run_locally: false,
  });
  let reply = { outcome: "OUTCOME_REFUSED", error: "no node has the service and room" }, node;
  const given_up = [];
  for (const place of [decision, ...decision.fallbacks].filter((place) => place.node)) {
    node = place.node;
    reply = await call(v1.AgentService, place.address, "Run", {
      key, service, payload, deadline_s: deadline_s - elapsed_s(),
      priority: decision.priority, cpu_share: decision.cpu_share,
    }).catch((error) => ({
      outcome: elapsed_s() < deadline_s ? "OUTCOME_FAILED" : "OUTCOME_MISSED", error: error.details,
    }));
    if (reply.handler_raised || ["OUTCOME_ON_TIME", "OUTCOME_MISSED"].includes(reply.outcome)) break;
    given_up.push({ node, outcome: reply.outcome });
  }
  const report = {
    sequence: 1, key, service, outcome: reply.outcome, node, given_up, delay_s: elapsed_s(),
    placement: node ? "PLACEMENT_EDGE" : "PLACEMENT_REJECT",
  };
  await call(v1.TerminalService, target, "ReportOutcomes", {
    reports: { sender: key.task_id, reports: [report] },
  }, 2).catch((error) => console.error(`the outcome was not reported: ${error.details}`));
  if (reply.outcome !== "OUTCOME_ON_TIME") throw new Error(`${reply.outcome}: ${reply.error}`);
  return { node, output: reply.output };
}

try {
  if (!output) throw new Error("usage: node terminal.js SERVICE INPUT OUTPUT [CONTROLLER]");
  const result = await offload(readFileSync(input));
  writeFileSync(output, result.output);
  console.log(`${service} ran on ${result.node}`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
