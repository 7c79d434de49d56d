import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { after, describe, type TestContext, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { NodeStreamableHTTPServerTransport } from "@modelcontextprotocol/node";
import { McpServer as McpServer1 } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { McpServer } from "@modelcontextprotocol/server";
import { type Connection, type Decision, Weir } from "weir-client";
import { broadcast, type LimitOptions, limitTools, report, withAddress } from "weir-client/mcp";
import { z } from "zod";
import { eventually, serve } from "./serve.js";

// The platform's limit of 60, in a window short enough to wait out.
const { url, nc, weir, stop } = await serve(`
extends: platform
rules:
  - {name: message-send, match: {resource: [mcp.tool.send_message, broadcast.send]}, per: [principal], limit: 60/12s, algorithm: sliding_log}
  - {name: ip-anonymous, match: {authenticated: false}, per: [ip], limit: 3/day, algorithm: sliding_log}
  - {name: tenant-total, per: [tenant], limit: 10000/day, algorithm: sliding_log}
  - {name: ai-tokens, per: [principal], limit: 50000/day, algorithm: sliding_log, unit: tokens}
  - {name: spend, match: {resource: mcp.tool.advise}, per: [principal], limit: $1/day, algorithm: sliding_log, unit: microusd}
prices: {coach: {input: 2, output: 10}}
`);
after(stop);

const options: LimitOptions = {
  service: "courier-mcp",
  tools: {
    summarise: { units: { tokens: 4000 } },
    advise: { model: "coach" },
    announce: { broadcasts: true },
    export: { resource: "data-export", operation: "read" },
    import: { units: (args) => ({ tokens: Number(args.size) }) },
  },
};

const text = (said: string) => ({ content: [{ type: "text" as const, text: said }] });

function courier(server: McpServer): McpServer {
  server.registerTool("inbox", { annotations: { readOnlyHint: true } }, () => text("empty"));
  limitTools(server, weir, options);
  server.registerTool("send_message", { inputSchema: { to: z.string() } }, ({ to }) => text(`sent to ${to}`));
  server.registerTool("draft", {}, () => text("old")).update({ name: "export", callback: () => text("new") });
  server.registerTool("strict", { inputSchema: z.strictObject({}) }, (args) => text(JSON.stringify(args)));
  server.registerTool("classify", { inputSchema: { intent: z.string() } }, ({ intent }) => text(intent));
  server.registerTool("import", { inputSchema: { size: z.number() } }, () => text("imported"));
  server.registerTool("summarise", { inputSchema: { used: z.number() } }, ({ used }, context) => {
    report(context, "tokens", used);
    report(context, "tokens", 1);
    return text("summary");
  });
  server.registerTool("advise", { inputSchema: {} }, (_, context) => {
    report(context, "input_tokens", 50_000);
    report(context, "output_tokens", 100_000);
    return text("advice");
  });
  server.registerTool("announce", { inputSchema: { to: z.array(z.string()) } }, async ({ to }, context) =>
    text(`told ${await broadcast(context, to, { news: "won" })}`),
  );
  return server;
}

async function call(client: Client, name: string, args: Record<string, unknown> = {}, _meta?: { intent: string }) {
  const result = await client.callTool({ name, arguments: args, _meta });
  const [content] = result.content as { text: string }[];
  return {
    failed: result.isError === true,
    said: content?.text ?? "",
    ...(result._meta?.["weir/decision"] as Decision),
  };
}

async function sixtyFirstIsRefusedUntilItsWaitIsOver(client: Client): Promise<void> {
  const send = () => call(client, "send_message", { to: "bo" });
  const admitted = await Promise.all(Array.from({ length: 60 }, send));
  assert.equal(admitted.filter((result) => result.allowed && !result.failed && !result.degraded).length, 60);
  const refused = await send();
  assert.deepEqual([refused.failed, refused.reason, refused.rule], [true, "limited", "message-send"]);
  const seconds = Number(/Try again in (\d+) second/.exec(refused.said)?.[1]);
  assert.equal(seconds, Math.ceil((refused.retry_after_ms ?? 0) / 1000));
  await sleep(seconds * 1000 + 5); // A timer can fire a millisecond early.
  assert.equal((await send()).failed, false);
}

/** Serves the courier over streamable HTTP, to a client whose verified token names the user. */
async function connect(t: TestContext, version: number, user?: string, scopes: string[] = []): Promise<Client> {
  const info = { name: "courier", version: "1" };
  const stateful = { sessionIdGenerator: () => "one" };
  const server = courier(version === 1 ? (new McpServer1(info) as unknown as McpServer) : new McpServer(info));
  const transport = new (version === 1 ? StreamableHTTPServerTransport : NodeStreamableHTTPServerTransport)(stateful);
  await server.connect(transport as NodeStreamableHTTPServerTransport);
  const auth = user ? { token: "secret", clientId: "app", scopes, extra: { sub: user, tenant: user } } : undefined;
  const http = createServer((request, response) =>
    withAddress(user ? undefined : `192.0.2.${version}`, () =>
      transport.handleRequest(Object.assign(request, { auth }), response),
    ),
  ).listen(0, "127.0.0.1");
  await once(http, "listening");
  const client = new Client({ name: "test", version: "1" });
  const address = new URL(`http://127.0.0.1:${(http.address() as AddressInfo).port}`);
  await client.connect(new StreamableHTTPClientTransport(address));
  t.after(async () => {
    await client.close();
    await server.close();
    http.close().closeAllConnections();
  });
  return client;
}

describe("the 61st send_message is refused, with a wait after which it succeeds", { concurrency: true }, () => {
  for (const version of [1, 2]) {
    test(`over HTTP, with SDK ${version}`, async (t) => {
      await sixtyFirstIsRefusedUntilItsWaitIsOver(await connect(t, version, `sender-${version}`));
    });
  }
  test("over stdio", async (t) => {
    const client = new Client({ name: "test", version: "1" });
    t.after(() => client.close());
    const program = fileURLToPath(new URL("stdio-server.js", import.meta.url));
    await client.connect(new StdioClientTransport({ command: process.execPath, args: [program, url] }));
    await sixtyFirstIsRefusedUntilItsWaitIsOver(client);
  });
});

for (const version of [1, 2]) {
  describe(`SDK ${version}`, () => {
    test("hints decide between read and write, and an agent's write needs an intent", async (t) => {
      const client = await connect(t, version, `agent-${version}`, ["mcp.ai_agent"]);
      const read = await call(client, "inbox");
      assert.deepEqual([read.said, read.rule], ["empty", "agent-total"]);
      const silent = await call(client, "send_message", { to: "bo" });
      assert.deepEqual([silent.failed, silent.reason], [true, "forbidden"]);
      assert.match(silent.said, /Call again with the argument "intent"/);
      const prose = await call(client, "send_message", { to: "bo" }, { intent: "say hello" });
      assert.match(prose.said, /^Cannot check the rate limit: intent/);
      assert.equal((await call(client, "send_message", { to: "bo" }, { intent: "greet" })).rule, "agent-write");
    });

    test("only an agent is offered the intent argument, which a tool sees only if it is its own", async (t) => {
      const agent = await connect(t, version, `model-${version}`, ["mcp.ai_agent"]);
      const person = await connect(t, version, `person-${version}`);
      const argumentsOfSend = async (client: Client) => {
        const { tools } = await client.listTools();
        return Object.keys(tools.find((tool) => tool.name === "send_message")?.inputSchema.properties ?? {});
      };
      assert.deepEqual(await argumentsOfSend(agent), ["to", "intent"]);
      assert.deepEqual(await argumentsOfSend(person), ["to"]);
      assert.equal((await call(agent, "strict", { intent: "tidy" })).said, "{}");
      assert.equal((await call(agent, "classify", { intent: "tidy" })).said, "tidy");
      assert.equal((await call(agent, "classify", { intent: "in prose" }, { intent: "tidy" })).said, "in prose");
    });

    test("a tool can have another resource, and stays limited when it is updated", async (t) => {
      const client = await connect(t, version, `exporter-${version}`);
      assert.equal((await call(client, "export")).said, "new");
      assert.match((await call(client, "export")).said, /^Rate limit exceeded for data-export/);
    });

    test("reported tokens replace the estimate, and a failure is refunded", async (t) => {
      const user = `reader-${version}`;
      const client = await connect(t, version, user);
      const left = async () => (await weir.peek({ resource: "r", user, units: { tokens: 1 } })).remaining;
      await call(client, "summarise", { used: 99 });
      assert.equal(await left(), 49_900);
      assert.equal((await call(client, "summarise", { used: -1 })).failed, true);
      assert.equal(await left(), 49_900);
      await call(client, "import", { size: 900 });
      assert.equal(await left(), 49_000);
      assert.match((await call(client, "import", { size: 50_001 })).said, /ask for less/);
    });

    test("the tokens that a tool reports are priced by its model", async (t) => {
      const user = `spender-${version}`;
      await call(await connect(t, version, user), "advise");
      const usage = await weir.usage({ user });
      assert.equal(usage.find(({ rule }) => rule === "spend")?.used, 1_100_000);
    });

    test("an anonymous caller is limited by address", async (t) => {
      const client = await connect(t, version);
      // The request that opened the session was the first of the three.
      const results = [await call(client, "inbox"), await call(client, "inbox"), await call(client, "inbox")];
      assert.deepEqual(
        results.map((result) => `${result.rule} ${result.allowed}`),
        ["ip-anonymous true", "ip-anonymous true", "ip-anonymous false"],
      );
    });

    test("a tool that broadcasts is charged once, whether or not it gets that far", async (t) => {
      const tenant = `club-${version}`;
      const client = await connect(t, version, tenant);
      const left = async () => (await weir.peek({ resource: "r", tenant })).remaining;
      const notified = nc.subscribe(`ratelimit.v1.notify.${tenant}.*`, { callback: () => {} });
      await nc.flush();
      const result = await call(client, "announce", { to: Array.from({ length: 500 }, (_, i) => `fan${i}`) });
      assert.deepEqual([result.said, result.resource], ["told 500", "broadcast.send"]);
      await eventually("the notifications", () => notified.getReceived() === 500);
      assert.equal(await left(), 9998); // Opening the session counts too.
      assert.equal((await call(client, "announce", { to: ["x".repeat(200)] })).failed, true);
      assert.equal(await left(), 9997);
    });
  });
}

test("version 1's older way to register is limited too, and a server cannot be limited twice", async () => {
  const server = limitTools(new McpServer1({ name: "old", version: "1" }), weir);
  const handler = server.tool("ping", () => text("pong")).handler as (context: object) => Promise<{ _meta: object }>;
  assert.ok("weir/decision" in (await handler({ signal: new AbortController().signal }))._meta);
  assert.throws(() => limitTools(server, weir), /twice/);
});

test("a broadcast whose reply is lost is not charged again", async (t) => {
  t.mock.method(console, "warn", () => {});
  const lossy: Connection = {
    request: async (subject, payload, { timeout }) => {
      const reply = await nc.request(subject, payload, { timeout });
      return subject.endsWith(".broadcast") ? Promise.reject(new Error("timeout")) : reply;
    },
  };
  const identify = () => ({ user: "lossy", tenant: "lossy" });
  const server = limitTools(new McpServer1({ name: "lossy", version: "1" }), new Weir(lossy), { ...options, identify });
  const tool = server.tool("announce", async (context) => text(`told ${await broadcast(context, ["bo"], {})}`));
  const handler = tool.handler as (context: object) => Promise<unknown>;
  await assert.rejects(handler({ signal: new AbortController().signal }), /could notify twice/);
  assert.equal((await weir.peek({ resource: "r", tenant: "lossy" })).remaining, 9999);
});
