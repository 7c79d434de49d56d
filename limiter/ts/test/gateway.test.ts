// The official clients call a server that knows nothing of Weir, through the gateway's proxy.
import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { once } from "node:events";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { after, test } from "node:test";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { Client as Client1 } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as Transport1 } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";
import { eventually, serve } from "./serve.js";

const newest = "2026-07-28";
const secret = "a secret that the test and the gateway share";

async function listen(server: Server): Promise<string> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

function newServer(): McpServer {
  const server = new McpServer({ name: "plain", version: "1" });
  server.registerTool("send_message", { inputSchema: z.strictObject({ to: z.string() }) }, ({ to }) => ({
    content: [{ type: "text", text: `sent to ${to}` }],
  }));
  return server;
}

const handle = toNodeHandler(createMcpHandler(newServer));
const upstream = createServer((request, response) => void handle(request, response));
const placeholder = createServer();
const proxy = await listen(placeholder);
await once(placeholder.close(), "close");

const { stop } = await serve(
  `
extends: platform
gateway:
  jwt: {claims: {scopes: scope}}
  routes: [{path: /mcp, mcp: true}]
rules:
  - {name: message-send, match: {resource: mcp.tool.send_message}, per: [principal], limit: 1/hour, algorithm: sliding_log}
`,
  `--proxy=${proxy}`,
  `--upstream=http://${await listen(upstream)}`,
  `--jwt-secret=${secret}`,
);
after(async () => {
  upstream.close().closeAllConnections();
  await stop();
});
const endpoint = new URL(`http://${proxy}/mcp`);
await eventually("the proxy", () => fetch(new URL("/health", endpoint)).then(Boolean, () => false));

/** The transport options of an AI agent that has a token of its own. */
function asAgent(sub: string) {
  const signed = [{ alg: "HS256" }, { sub, scope: "mcp.ai_agent" }]
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  const signature = createHmac("sha256", secret).update(signed).digest("base64url");
  return { requestInit: { headers: { Authorization: `Bearer ${signed}.${signature}` } } };
}

async function assertTheModelReadsEachRefusal(client: Client | Client1): Promise<void> {
  const { tools } = await client.listTools();
  assert.ok(tools[0]?.inputSchema.properties?.intent);
  for (const [intent, isError, text] of [
    [undefined, true, /^Forbidden by rule agent-write.* the argument "intent"/],
    ["greet", false, /^sent to bo$/],
    ["greet", true, /^Rate limit exceeded for mcp.tool.send_message\..* Try again in (1 hour|5\d minutes)\.$/],
  ] as const) {
    const result = await client.callTool({ name: "send_message", arguments: { to: "bo", intent } });
    assert.match((result.content as { text: string }[])[0]?.text ?? "", text);
    assert.equal(result.isError === true, isError);
  }
}

for (const version of ["2025-03-26", "2025-11-25", newest]) {
  test(`the client reads a refusal through the proxy on ${version}`, async (t) => {
    const speaks =
      version === newest
        ? { versionNegotiation: { mode: { pin: version } } }
        : { supportedProtocolVersions: [version] };
    const client = new Client({ name: "test", version: "1" }, speaks);
    await client.connect(new StreamableHTTPClientTransport(endpoint, asAgent(version)));
    t.after(() => client.close());
    assert.equal(client.getNegotiatedProtocolVersion(), version);
    await assertTheModelReadsEachRefusal(client);
  });
}

test("version 1 of the client reads a refusal through the proxy", async (t) => {
  const client = new Client1({ name: "test", version: "1" });
  await client.connect(new Transport1(endpoint, asAgent("version-1")));
  t.after(() => client.close());
  await assertTheModelReadsEachRefusal(client);
});
