import { AsyncLocalStorage } from "node:async_hooks";
import type { Weir } from "./client.js";
import { ToolCall } from "./mcp-call.js";
import { type Caller, fromToken, readContext } from "./mcp-caller.js";
import type { Check, Id } from "./messages.js";

export { type Caller, fromToken, type VerifiedToken } from "./mcp-caller.js";

export interface LimitOptions {
  /** The server's name in the policy, such as courier-mcp. */
  service?: string;
  /** Describes, by name, the tools for which the defaults are not enough. */
  tools?: Record<string, ToolLimit>;
  /** Says who makes a call. The default is `fromToken`, and the user "local" for a call that is not over HTTP. */
  identify?: (caller: Caller) => Partial<Check> | Promise<Partial<Check>>;
}

/** Says how a tool is charged. */
export interface ToolLimit {
  /** The default is mcp.tool.<name>. */
  resource?: string;
  /** The default is read if the tool has readOnlyHint, and otherwise write. */
  operation?: string;
  /** Reserved for each call, such as an estimate of its tokens. See `report`. */
  units?: Record<string, number> | ((args: Record<string, unknown>) => Record<string, number>);
  /**
   * Leaves the charge to the tool's call of `broadcast`, so the tool runs before any check and should do
   * nothing else first. If it does not broadcast, it is charged as it returns.
   */
  broadcasts?: boolean;
}

type Handler = (...args: unknown[]) => unknown;

/** What versions 1 and 2 of the SDK both return for a registered tool. */
interface RegisteredTool {
  handler: Handler | object;
  annotations?: { readOnlyHint?: boolean };
  update(changes: { name?: string | null; callback?: Handler }): void;
}

interface Registry {
  registerTool: (name: string, ...rest: unknown[]) => RegisteredTool;
  tool?: Registry["registerTool"];
  _registeredTools?: Record<string, RegisteredTool>;
}

const limitedServers = new WeakSet<object>();
const runningCalls = new WeakMap<object, ToolCall>();
const addresses = new AsyncLocalStorage<string | undefined>();
let warnedOfNobody = false;

/**
 * Checks every call of a server's tools, whether they are registered before or after, and returns the
 * server. It takes the McpServer of version 1 or 2 of the official SDK.
 *
 * A refused call gets an isError result that gives the wait, because clients show that to the model.
 * Each result carries its decision in `_meta["weir/decision"]`.
 */
export function limitTools<Server extends { registerTool: (...args: never[]) => unknown }>(
  server: Server,
  weir: Weir,
  options: LimitOptions = {},
): Server {
  if (limitedServers.has(server)) {
    throw new Error("limitTools: the server is already limited, and would charge each call twice");
  }
  limitedServers.add(server);
  const registry = server as unknown as Registry;
  for (const [name, tool] of Object.entries(registry._registeredTools ?? {})) {
    limit(name, tool, weir, options);
  }
  for (const method of ["registerTool", "tool"] as const) {
    const register = registry[method]?.bind(server);
    if (register) {
      registry[method] = (name, ...rest) => limit(name, register(name, ...rest), weir, options);
    }
  }
  return server;
}

/**
 * Adds to what the running tool has used of a unit that it reserves. The sum replaces the reservation
 * when the tool returns. `context` is the last argument of the tool's callback.
 */
export function report(context: object, unit: string, amount: number): void {
  running(context).report(unit, amount);
}

/**
 * Sends a payload to the recipients as the caller of the running tool, which must have `broadcasts` set,
 * and returns how many distinct ones there are. A refusal is thrown, and becomes the usual result.
 */
export async function broadcast(context: object, recipients: readonly Id[], payload: unknown): Promise<number> {
  return running(context).broadcast(recipients, payload);
}

/** Gives the client's address to the tool calls that `handle` serves, since the SDK does not pass it on. */
export function withAddress<T>(address: string | undefined, handle: () => T): T {
  return addresses.run(address, handle);
}

function running(context: object): ToolCall {
  const call = runningCalls.get(context);
  if (!call) {
    throw new Error("this is not the context of a tool call on a server given to limitTools");
  }
  return call;
}

function limit(firstName: string, tool: RegisteredTool, weir: Weir, options: LimitOptions): RegisteredTool {
  let name = firstName;
  const limited =
    (handler: Handler): Handler =>
    async (...args) => {
      const context = args.at(-1) as object; // A tool without an input schema gets nothing else.
      const { caller, intent, signal } = readContext(context);
      const { resource, operation, units, broadcasts = false } = options.tools?.[name] ?? {};
      const identity = await (options.identify ?? identifyByToken)(caller);
      const input = (args.length > 1 ? args[0] : {}) as Record<string, unknown>;
      const check: Check = {
        ...identity,
        resource: resource ?? `mcp.tool.${name}`,
        operation: operation ?? (tool.annotations?.readOnlyHint ? "read" : "write"),
        service: identity.service ?? options.service,
        ip: identity.ip ?? addresses.getStore(),
        intent: identity.intent ?? intent,
        units: { ...identity.units, ...(typeof units === "function" ? units(input) : units) },
      };
      warnIfNobody(check);
      const call = new ToolCall(weir, check, broadcasts, signal);
      runningCalls.set(context, call);
      return call.serve(async () => handler(...args));
    };

  const update = tool.update.bind(tool);
  tool.update = (changes) => {
    name = changes.name ?? name;
    update(changes.callback ? { ...changes, callback: limited(changes.callback) } : changes);
  };
  if (typeof tool.handler === "function") {
    tool.update({ callback: tool.handler as Handler });
  }
  return tool;
}

function identifyByToken({ token, overHttp }: Caller): Partial<Check> {
  return token || overHttp ? fromToken(token) : { user: "local" };
}

function warnIfNobody(check: Check): void {
  if (!warnedOfNobody && (check.api_key ?? check.user ?? check.token ?? check.tenant ?? check.ip) === undefined) {
    warnedOfNobody = true;
    console.warn(
      "a tool call has neither an identity nor an address, so no limit per caller applies: " +
        "verify a bearer token, or serve the request inside withAddress",
    );
  }
}
