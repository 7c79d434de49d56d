// Each SDK's client against the other's server, on every protocol version, and calls of several rounds.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { after, type TestContext, test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { Client, InMemoryTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { Client as Client1 } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as Transport1 } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { createMcpHandler, inputRequired, McpServer } from "@modelcontextprotocol/server";
import { Weir } from "weir-client";
import { limitTools, report } from "weir-client/mcp";
import { z } from "zod";
import { eventually, serve } from "./serve.js";

const newest = "2026-07-28";
const versions = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", newest];

const { url, nc, weir, stop } = await serve(`
extends: platform
rules:
  - {name: message-send, match: {resource: mcp.tool.send_message}, per: [principal], limit: 1/hour, algorithm: sliding_log}
  - {name: pay, match: {resource: mcp.tool.pay}, per: [principal], limit: 1/hour, algorithm: sliding_log}
  - {name: ai-tokens, per: [principal], limit: 50000/day, algorithm: sliding_log, unit: tokens}
`);

const program = (name: string) => fileURLToPath(new URL(name, import.meta.url));
const text = (said: string) => ({ content: [{ type: "text" as const, text: said }] });
const textOf = (result: object) => (result as ReturnType<typeof text>).content[0]?.text ?? "";

async function listen(server: Server): Promise<string> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** Starts the example Go server. Each name is the token of an AI agent of that name. */
async function startGoServer(agents: string[]): Promise<URL> {
  const placeholder = createServer();
  const address = await listen(placeholder);
  await once(placeholder.close(), "close");
  const tokens = agents.map((agent) => `--token=${agent}:${agent}:club:mcp.ai_agent`);
  const child = spawn(program("example-mcp"), [`--nats=${url}`, "--timeout=1m", `--http=${address}`, ...tokens]);
  after(() => child.kill());
  const endpoint = new URL(`http://${address}`);
  await eventually("the Go server", () => fetch(endpoint).then(Boolean, () => false));
  return endpoint;
}

function newTypeScriptServer(identify?: () => { user: string }, client = weir): McpServer {
  const server = new McpServer({ name: "courier", version: "1" });
  limitTools(server, client, { identify, tools: { pay: { operation: "read", units: { tokens: 4000 } } } });
  const inputSchema = z.strictObject({ to: z.string(), text: z.string() });
  server.registerTool("send_message", { inputSchema }, () => text('{"recipients":1}'));
  server.registerTool("pay", { inputSchema: { amount: z.number() } }, (_args, context) => {
    report(context, "tokens", 50);
    const sure = inputRequired.elicit({ message: "Sure?", requestedSchema: { type: "object", properties: {} } });
    return context.mcpReq.inputResponses ? text("paid") : inputRequired({ inputRequests: { sure }, requestState: "s" });
  });
  return server;
}

/** Serves each request with a new server, to the AI agent that the bearer token names. */
async function startTypeScriptServer(client: () => Weir = () => weir): Promise<string> {
  const handle = toNodeHandler(createMcpHandler(() => newTypeScriptServer(undefined, client())));
  const http = createServer((request, response) => {
    const token = request.headers.authorization ?? "";
    const auth = { token, clientId: "app", scopes: ["mcp.ai_agent"], extra: { sub: token.replace("Bearer ", "") } };
    void handle(Object.assign(request, { auth }), response);
  });
  after(() => http.close().closeAllConnections());
  return `http://${await listen(http)}`;
}

const goServer = await startGoServer([...versions.map((version) => `ts-${version}`), "ts-sdk-1"]);
const typeScriptServer = await startTypeScriptServer();
after(stop);

const as = (token: string) => ({ requestInit: { headers: { Authorization: `Bearer ${token}` } } });

async function connect(t: TestContext, endpoint: URL | string, version: string, token: string): Promise<Client> {
  const speaks =
    version === newest ? { versionNegotiation: { mode: { pin: version } } } : { supportedProtocolVersions: [version] };
  const client = new Client({ name: "test", version: "1" }, speaks);
  await client.connect(new StreamableHTTPClientTransport(new URL(endpoint), as(token)));
  t.after(() => client.close());
  assert.equal(client.getNegotiatedProtocolVersion(), version);
  return client;
}

async function callFromGo(
  version: string,
  token: string,
  tool: string,
  calls: object[],
  server = typeScriptServer,
): Promise<string[]> {
  const args = [server, version, token, tool, ...calls.map((call) => JSON.stringify(call))];
  const { stdout } = await promisify(execFile)(program("goclient"), args);
  const [agreed, ...said] = stdout.trim().split("\n");
  assert.equal(agreed, version);
  return said;
}

// A model forgets its intent, gives it in prose, gets it right, and then meets the limit.
const hello = { to: "bo", text: "hello" };
const attempts = [hello, ...["say hello", "greet", "greet"].map((intent) => ({ ...hello, intent }))];

function assertTheModelCouldAct(said: string[]): void {
  assert.match(said[0] ?? "", /^Forbidden by rule agent-write.* the argument "intent"/);
  assert.match(said[1] ?? "", /^Cannot check the rate limit: intent: must be a short code/);
  assert.equal(said[2], '{"recipients":1}');
  assert.match(said[3] ?? "", /allows you 1 call per hour, with 0 left\..* Try again in (1 hour|5\d minutes)\.$/);
}

async function attemptEach(client: Client | Client1): Promise<string[]> {
  const { tools } = await client.listTools();
  assert.ok(tools.every((tool) => tool.inputSchema.properties?.intent));
  const said: string[] = [];
  for (const args of attempts) {
    said.push(textOf(await client.callTool({ name: "send_message", arguments: args })));
  }
  return said;
}

for (const version of versions) {
  test(`the TypeScript client reads the Go server's refusals on ${version}`, async (t) => {
    assertTheModelCouldAct(await attemptEach(await connect(t, goServer, version, `ts-${version}`)));
  });

  test(`the Go client reads the TypeScript server's refusals on ${version}`, async () => {
    assertTheModelCouldAct(await callFromGo(version, `go-${version}`, "send_message", attempts));
  });
}

test("version 1 of the TypeScript client reads the Go server's refusals", async (t) => {
  const client = new Client1({ name: "test", version: "1" });
  await client.connect(new Transport1(goServer, as("ts-sdk-1")));
  t.after(() => client.close());
  assertTheModelCouldAct(await attemptEach(client));
});

test("the TypeScript client reads the TypeScript server's refusals on the newest protocol", async (t) => {
  assertTheModelCouldAct(await attemptEach(await connect(t, typeScriptServer, newest, "ts-to-ts")));
});

const tokensLeft = async (user: string) => (await weir.peek({ resource: "r", user, units: { tokens: 1 } })).remaining;

test("a call that asks for input is charged once, and settled for all of its rounds", async () => {
  const [first, second] = await callFromGo(newest, "payer", "pay", [{ amount: 1 }, { amount: 1 }]);
  assert.equal(first, "paid");
  assert.match(second ?? "", /^Rate limit exceeded/);
  assert.equal(await tokensLeft("payer"), 49_900);
});

test("so is one whose rounds reach different replicas", async () => {
  // Each request has a client of its own, and so shares no memory with the last.
  const replicas = await startTypeScriptServer(() => new Weir(nc, { timeoutMs: 60_000 }));
  const [first, second] = await callFromGo(newest, "roamer", "pay", [{ amount: 1 }, { amount: 1 }], replicas);
  assert.equal(first, "paid");
  assert.match(second ?? "", /^Rate limit exceeded/);
  assert.equal(await tokensLeft("roamer"), 49_900);
});

test("so is one for which the SDK fetches the input, on an older protocol", async (t) => {
  const [near, far] = InMemoryTransport.createLinkedPair();
  await newTypeScriptServer(() => ({ user: "older-payer" })).connect(far);
  const client = new Client({ name: "test", version: "1" }, { capabilities: { elicitation: { form: {} } } });
  client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: {} }));
  await client.connect(near);
  t.after(() => client.close());
  assert.equal(textOf(await client.callTool({ name: "pay", arguments: { amount: 1 } })), "paid");
  assert.equal(await tokensLeft("older-payer"), 49_900);
});

test("a round that is forged, altered or replayed is charged", async () => {
  const pay = async (amount: number, round: object = {}) => {
    const _meta = {
      "io.modelcontextprotocol/protocolVersion": newest,
      "io.modelcontextprotocol/clientInfo": { name: "test", version: "1" },
      "io.modelcontextprotocol/clientCapabilities": { elicitation: { form: {} } },
    };
    const params = { name: "pay", arguments: { amount }, _meta, ...round };
    const response = await fetch(typeScriptServer, {
      method: "POST",
      headers: {
        Authorization: "Bearer forger",
        Accept: "application/json, text/event-stream",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": newest,
        "Mcp-Method": "tools/call",
        "Mcp-Name": "pay",
      },
      body: JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params }),
    });
    return response.text();
  };
  const answer = { requestState: "s", inputResponses: { sure: { action: "accept", content: {} } } };
  assert.match(await pay(1), /input_required/);
  assert.match(await pay(2, answer), /Rate limit exceeded/);
  assert.match(await pay(1, { ...answer, requestState: "forged" }), /Rate limit exceeded/);
  assert.match(await pay(1, answer), /paid/);
  assert.match(await pay(1, answer), /Rate limit exceeded/);
});
