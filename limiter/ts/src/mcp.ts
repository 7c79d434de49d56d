import type { Weir } from "./client.js";
import type { ToolCall } from "./mcp-call.js";
import type { Caller } from "./mcp-caller.js";
import { clientAddress, LimitedServer, type McpServer, runningCalls } from "./mcp-server.js";
import type { Check, Id } from "./messages.js";

export { type Caller, fromToken, type VerifiedToken } from "./mcp-caller.js";

export interface LimitOptions {
  /** The server's name in the policy, such as courier-mcp. */
  service?: string;
  /** Describes, by name, the tools for which the defaults are not enough. */
  tools?: Record<string, ToolLimit>;
  /**
   * Says who makes a call. The default is `fromToken`, and the user "local" for a call that is not over HTTP.
   * It is also asked who makes a tools/list, and any other request over HTTP.
   */
  identify?: (caller: Caller) => Partial<Check> | Promise<Partial<Check>>;
  /** Reports, under the name `service`, how long tools run and how many fail. Adaptive limits follow such reports. */
  reportLoad?: boolean;
}

/** Says how a tool is charged. */
export interface ToolLimit {
  /** The default is mcp.tool.<name>. */
  resource?: string;
  /** The default is read if the tool has readOnlyHint, and otherwise write. */
  operation?: string;
  /** Reserved for each call, such as an estimate of its tokens. See `report`. */
  units?: Record<string, number> | ((args: Record<string, unknown>) => Record<string, number>);
  /** The model that the tool calls, so that Weir can price the tokens which it reports. */
  model?: string;
  /**
   * Leaves the charge to the tool's call of `broadcast`, so the tool runs before any check and should do
   * nothing else first. If it does not broadcast, it is charged as it returns.
   */
  broadcasts?: boolean;
}

const limitedServers = new WeakSet<object>();

/**
 * Checks every call of a server's tools, whether they are registered before or after, and returns the
 * server. Over HTTP, it charges other requests as reads of the resource "mcp".
 * It takes the McpServer of version 1 or 2 of the official SDK.
 *
 * A refused call gets an isError result that says what is spent and how long to wait, because clients show
 * that to the model. Each result carries its decision in `_meta["weir/decision"]`.
 */
export function limitTools<Server extends { registerTool: (...args: never[]) => unknown }>(
  server: Server,
  weir: Weir,
  options: LimitOptions = {},
): Server {
  if (limitedServers.has(server)) {
    throw new Error("limitTools: the server is already limited, and would charge each call twice");
  }
  if (options.reportLoad && !options.service) {
    throw new Error("limitTools: reportLoad needs service, the name to report under");
  }
  limitedServers.add(server);
  new LimitedServer(server as unknown as McpServer, weir, options).install();
  return server;
}

/**
 * Adds to what the running tool has used of a unit that it reserves. The sum replaces the reservation
 * when the tool returns. `context` is the last argument of the tool's callback.
 */
export function report(context: object, unit: string, amount: number): void {
  runningCall(context).report(unit, amount);
}

/**
 * Sends a payload to the recipients as the caller of the running tool, which must have `broadcasts` set,
 * and returns how many distinct ones there are. A refusal is thrown, and becomes the usual result.
 */
export async function broadcast(context: object, recipients: readonly Id[], payload: unknown): Promise<number> {
  return runningCall(context).broadcast(recipients, payload);
}

/** Gives the client's address to the tool calls that `handle` serves, since the SDK does not pass it on. */
export function withAddress<T>(address: string | undefined, handle: () => T): T {
  return clientAddress.run(address, handle);
}

function runningCall(context: object): ToolCall {
  const call = runningCalls.get(context);
  if (!call) {
    throw new Error("this is not the context of a tool call on a server given to limitTools");
  }
  return call;
}
