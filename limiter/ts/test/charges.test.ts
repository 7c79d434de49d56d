// The tests of the proxy and of the Go middleware read the same cases.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { after, test } from "node:test";
import { NodeStreamableHTTPServerTransport } from "@modelcontextprotocol/node";
import { McpServer as McpServer1 } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { McpServer } from "@modelcontextprotocol/server";
import { limitTools, withAddress } from "weir-client/mcp";
import { z } from "zod";
import { serve } from "./serve.js";

interface Case {
  method: string;
  tool?: string;
  annotations?: object;
  params?: object;
  resource?: string;
  operation?: string;
}

const file = new URL("../../internal/mcpcall/testdata/charges.json", import.meta.url);
const cases: Case[] = JSON.parse(await readFile(file, "utf8"));
const each = "per: [ip], limit: 20/day, algorithm: sliding_log";
const rules = cases.flatMap(({ resource, operation }, i) =>
  resource ? `{name: r${i}, match: {resource: ${resource}, operation: ${operation}}, ${each}}` : [],
);
const { nc, weir, stop } = await serve(`rules: [{name: all, ${each}}, ${rules.join(", ")}]`);
after(stop);

function newServer(version: number): McpServer {
  const info = { name: "s", version: "1" };
  const server = limitTools(version === 1 ? (new McpServer1(info) as unknown as McpServer) : new McpServer(info), weir);
  for (const [name, annotations] of new Map(cases.map((c) => [c.tool, c.annotations]))) {
    if (name) {
      server.registerTool(name, { annotations, inputSchema: { text: z.string().optional() } }, () => ({ content: [] }));
    }
  }
  server.registerResource("note", "note://a", {}, () => ({ contents: [] }));
  return server;
}

for (const version of [1, 2]) {
  test(`SDK ${version} charges as Go does, refuses when all is spent, and obeys a block`, async (t) => {
    const ip = `192.0.2.${version}`;
    const http = createServer(async (request, response) => {
      const Transport = version === 1 ? StreamableHTTPServerTransport : NodeStreamableHTTPServerTransport;
      const transport = new Transport({ sessionIdGenerator: undefined, enableJsonResponse: true });
      await newServer(version).connect(transport as NodeStreamableHTTPServerTransport);
      await withAddress(ip, () => transport.handleRequest(request, response));
    }).listen(0, "127.0.0.1");
    await once(http, "listening");
    t.after(() => http.close().closeAllConnections());
    const post = async (method: string, params: object = {}) => {
      const response = await fetch(`http://127.0.0.1:${(http.address() as AddressInfo).port}`, {
        method: "POST",
        headers: { Accept: "application/json, text/event-stream", "Content-Type": "application/json" },
        body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }),
      });
      return (await response.json()) as { error?: { message: string } };
    };
    const used = async (rule: string) => (await weir.usage({ ip })).find((usage) => usage.rule === rule)?.used ?? NaN;

    for (const [i, { method, tool, params, resource }] of cases.entries()) {
      const rule = resource ? `r${i}` : "all";
      const [all, own] = [await used("all"), await used(rule)];
      await post(method, { name: tool, arguments: tool && {}, ...params });
      const charged = [(await used("all")) - all, (await used(rule)) - own];
      assert.deepEqual(charged, resource ? [1, 1] : [0, 0], JSON.stringify(cases[i]));
    }
    await weir.check({ resource: "r", ip, cost: 20 - (await used("all")) });
    assert.match((await post("resources/read", { uri: "note://a" })).error?.message ?? "", /^Rate limit exceeded/);
    assert.equal((await post("ping")).error, undefined);
    await nc.request("ratelimit.v1.admin.block.set", JSON.stringify({ ip }), { timeout: 60_000 });
    assert.match((await post("ping")).error?.message ?? "", /operator has blocked/);
  });
}
