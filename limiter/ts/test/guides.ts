// The code in the guides. It is compiled, and never run.
import type { IncomingMessage, ServerResponse } from "node:http";
import type { NodeStreamableHTTPServerTransport } from "@modelcontextprotocol/node";
import { McpServer } from "@modelcontextprotocol/server";
import { connect } from "@nats-io/transport-node";
import { Weir } from "weir-client";
import { limitedFetch } from "weir-client/fetch";
import { broadcast, limitTools, report, withAddress } from "weir-client/mcp";
import { z } from "zod";

declare const request: IncomingMessage;
declare const response: ServerResponse;
declare const transport: NodeStreamableHTTPServerTransport;
declare const button: HTMLButtonElement;
declare const notice: HTMLElement;
declare function askModel(question: string): Promise<{ answer: string; tokens: number }>;
declare function push(lost: AbortSignal): Promise<void>;

const weir = new Weir(await connect({ servers: "127.0.0.1:4222", maxReconnectAttempts: -1 }));
const server = new McpServer({ name: "courier", version: "1" });
limitTools(server, weir, { service: "courier-mcp" });

await withAddress(request.socket.remoteAddress, () => transport.handleRequest(request, response));

limitTools(server, weir, { tools: { ask: { units: { tokens: 4000 } }, announce: { broadcasts: true } } });

server.registerTool("ask", { inputSchema: { question: z.string() } }, async ({ question }, context) => {
  const { answer, tokens } = await askModel(question);
  report(context, "tokens", tokens);
  return { content: [{ type: "text", text: answer }] };
});

server.registerTool("announce", { inputSchema: { fans: z.array(z.string()) } }, async ({ fans }, context) => {
  const told = await broadcast(context, fans, { text: "We won" });
  return { content: [{ type: "text", text: `Told ${told} fans.` }] };
});

const api = limitedFetch();
api.subscribe(({ secondsToWait, refusals }) => {
  button.disabled = secondsToWait > 0;
  notice.textContent = secondsToWait > 0 ? `Try again in ${secondsToWait} seconds.` : "";
  if (refusals >= 3) notice.append(" Is another tab or program using your account?");
});
await api.fetch("/api/messages", { method: "POST", body: "hello" });

const reservation = await weir.reserve({ resource: "ask", user: "ada", units: { tokens: 4000 } });
if (reservation.decision.allowed) {
  const { tokens } = await askModel("Who won?");
  await reservation.settle({ units: { tokens } });
}

const lease = await weir.lease({ resource: "sse", user: "ada" });
if (lease.decision.allowed) {
  await push(lease.lost).finally(lease.release);
}
