import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Client, InMemoryTransport } from "@modelcontextprotocol/client";
import { McpServer } from "@modelcontextprotocol/server";
import { broadcast, limitTools } from "weir-client/mcp";
import { eventually, serve } from "./serve.js";

const { nc, weir, stop } = await serve(`
rules: [{name: calls, per: [user], limit: 1000/minute}, {name: none, match: {resource: broadcast.send}, per: [user], limit: 0/minute}]
adaptive: [{name: api, service: api, rules: [calls], latency: 100ms}]
`);
after(stop);

const reports: { service: string; calls: number; failed: number; latency_ms: number }[] = [];
nc.subscribe("ratelimit.v1.load", { callback: (_error, message) => void reports.push(message.json()) });

test("slow calls are summed up, and lower the limit", async () => {
  for (let call = 1; call <= 10; call++) {
    weir.reportCall("api", call * 100, call === 1);
  }
  await eventually("a lower limit", async () => (await weir.peek({ resource: "r", user: 1 })).adapted === true);
  assert.deepEqual(reports, [{ service: "api", calls: 10, failed: 1, latency_ms: 900 }]);
  assert.throws(() => weir.reportCall("api", Number.NaN), RangeError);
});

test("limitTools reports its tools' calls when asked to", async () => {
  const server = limitTools(new McpServer({ name: "s", version: "1" }), weir, {
    service: "tools",
    reportLoad: true,
    identify: () => ({ user: "ada", tenant: "club" }),
    tools: { announce: { broadcasts: true } },
  });
  server.registerTool("announce", {}, (context) => broadcast(context, ["bo"], {}).then(() => ({ content: [] })));
  server.registerTool("works", {}, () => ({ content: [] }));
  server.registerTool("breaks", {}, () => Promise.reject(new Error("the database is down")));
  const [near, far] = InMemoryTransport.createLinkedPair();
  const client = new Client({ name: "c", version: "1" });
  await Promise.all([server.connect(far), client.connect(near)]);
  for (const name of ["announce", "works", "works", "breaks"]) {
    await client.callTool({ name });
  }
  const total = (field: "calls" | "failed") =>
    reports.reduce((sum, report) => sum + (report.service === "tools" ? report[field] : 0), 0);
  await eventually("a report", () => total("failed") === 1);
  assert.equal(total("calls"), 3);
  await client.close();
});
