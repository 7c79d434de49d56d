import { McpServer } from "@modelcontextprotocol/server";
import { StdioServerTransport } from "@modelcontextprotocol/server/stdio";
import { connect } from "@nats-io/transport-node";
import { Weir } from "weir-client";
import { limitTools } from "weir-client/mcp";

const nc = await connect({ servers: process.argv[2], maxReconnectAttempts: -1 });
const weir = new Weir(nc, { timeoutMs: 60_000 });
const server = limitTools(new McpServer({ name: "courier", version: "1" }), weir, { service: "courier-mcp" });
server.registerTool("send_message", {}, () => ({ content: [{ type: "text", text: "sent" }] }));
process.stdin.on("end", () => nc.close());
await server.connect(new StdioServerTransport());
