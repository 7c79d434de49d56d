import { AsyncLocalStorage } from "node:async_hooks";
import type { Weir } from "./client.js";
import type { LimitOptions } from "./mcp.js";
import { needsInput, ToolCall, type ToolResult } from "./mcp-call.js";
import { identifyByToken, readContext } from "./mcp-caller.js";
import { declareIntent, type InputSchema, isAgent, type ToolList, takeIntent } from "./mcp-intent.js";
import { PausedCalls, type Round } from "./mcp-rounds.js";
import { SessionLimiter } from "./mcp-session.js";
import type { Check } from "./messages.js";
import { hasTokens } from "./units.js";

type ToolCallback = (...args: unknown[]) => unknown;
type RequestHandler = (request: ToolRequest, context: object) => Promise<unknown>;

interface ToolRequest {
  params?: { name?: string; arguments?: unknown };
}

/** What versions 1 and 2 of the SDK both return for a registered tool. */
interface RegisteredTool {
  handler: ToolCallback | object;
  inputSchema?: InputSchema;
  annotations?: { readOnlyHint?: boolean };
  update(changes: { name?: string | null; callback?: ToolCallback }): void;
}

/** What the McpServer of versions 1 and 2 have in common. The SDK offers no public way to the last two. */
export interface McpServer {
  registerTool: (name: string, ...rest: unknown[]) => RegisteredTool;
  tool?: McpServer["registerTool"];
  _registeredTools?: Record<string, RegisteredTool>;
  server?: { _requestHandlers?: Map<string, RequestHandler> };
}

/** What a tool's callback needs to know of its tools/call request, which the SDK does not show it. */
interface RequestScope {
  intentArgument?: string | undefined;
  reachedTool?: boolean;
  /** Set if the request claims to continue a call that asked for input. */
  continues?: Round | undefined;
  /** The call, once its tool has asked for input. */
  awaitingInput?: ToolCall | undefined;
}

/** The address of the client whose request is being served. */
export const clientAddress = new AsyncLocalStorage<string | undefined>();
/** The calls whose tools are running, by the context that their callbacks were given. */
export const runningCalls = new WeakMap<object, ToolCall>();

const requestScope = new AsyncLocalStorage<RequestScope>();
/** These are kept by client and not by server, because a stateless application builds a server for each request. */
const sharedByClient = new WeakMap<Weir, { pausedCalls: PausedCalls; session: SessionLimiter }>();
/** MCP allows no longer name. One that is longer is still counted. */
const maxToolNameBytes = 128;
let warnedOfNoIdentity = false;

/**
 * Limits one server. It wraps each tool's callback, where the call is charged, and also the handlers of
 * tools/list and tools/call, which see what is sent before the SDK validates it.
 */
export class LimitedServer {
  readonly #pausedCalls: PausedCalls;
  readonly #session: SessionLimiter;
  #handlersAreWrapped = false;

  constructor(
    private readonly server: McpServer,
    private readonly weir: Weir,
    private readonly options: LimitOptions,
  ) {
    const shared = sharedByClient.get(weir) ?? {
      pausedCalls: new PausedCalls(weir.connection),
      session: new SessionLimiter(weir),
    };
    sharedByClient.set(weir, shared);
    this.#pausedCalls = shared.pausedCalls;
    this.#session = shared.session;
  }

  /** Limits the tools that the server has, and those that it is given later. */
  install(): void {
    this.#limitOtherRequests();
    for (const [name, tool] of Object.entries(this.server._registeredTools ?? {})) {
      this.#limit(name, tool);
    }
    for (const method of ["registerTool", "tool"] as const) {
      const register = this.server[method]?.bind(this.server);
      if (register) {
        this.server[method] = (name, ...rest) => this.#limit(name, register(name, ...rest));
      }
    }
  }

  /** The SDK looks a handler up for each request, so this also covers those that are set later. */
  #limitOtherRequests(): void {
    const handlers = this.server.server?._requestHandlers;
    if (!handlers) {
      return;
    }
    handlers.get = (method) => {
      const handle = ownHandler(handlers, method);
      if (!handle || method === "tools/call") {
        return handle;
      }
      return async (request, context) => {
        const { caller, signal } = readContext(context);
        if (caller.overHttp) {
          const check = { ...(await this.#describeCaller(context)), resource: "mcp", operation: "read" };
          await this.#session.admit(method, check, signal);
        }
        return handle(request, context);
      };
    };
  }

  #limit(registeredName: string, tool: RegisteredTool): RegisteredTool {
    this.#wrapHandlers(); // The SDK makes them when the first tool is registered.
    let name = registeredName;
    const update = tool.update.bind(tool);
    tool.update = ({ callback, ...changes }) => {
      name = changes.name ?? name;
      update(callback ? { ...changes, callback: (...args) => this.#runTool(name, tool, callback, args) } : changes);
    };
    if (typeof tool.handler === "function") {
      tool.update({ callback: tool.handler as ToolCallback });
    }
    return tool;
  }

  #wrapHandlers(): void {
    const handlers = this.server.server?._requestHandlers;
    const list = handlers && ownHandler(handlers, "tools/list");
    const call = handlers && ownHandler(handlers, "tools/call");
    if (this.#handlersAreWrapped || !handlers || !list || !call) {
      return;
    }
    this.#handlersAreWrapped = true;
    handlers.set("tools/call", (request, context) => this.#handleCall(call, request, context));
    handlers.set("tools/list", async (request, context) => {
      const page = (await list(request, context)) as ToolList;
      return (await this.#comesFromAgent(context)) ? declareIntent(page) : page;
    });
  }

  /** Takes an agent's intent out of the arguments, and keeps a call that asks for input for its next round. */
  async #handleCall(handle: RequestHandler, request: ToolRequest, context: object): Promise<unknown> {
    const scope: RequestScope = {};
    let { name = "", arguments: args } = request.params ?? {};
    if (args && typeof args === "object" && "intent" in args && (await this.#comesFromAgent(context))) {
      const { intent, forTool } = takeIntent(args, this.server._registeredTools?.[name]?.inputSchema);
      scope.intentArgument = intent;
      args = forTool;
      request = { ...request, params: { ...request.params, arguments: forTool } };
    }
    const { requestState, hasInputResponses } = readContext(context);
    if (requestState !== undefined || hasInputResponses) {
      scope.continues = { tool: name, arguments: args, requestState };
    }

    let result: ToolResult | undefined;
    try {
      const run = async () => (await requestScope.run(scope, () => handle(request, context))) as ToolResult;
      result = await this.#chargeIfNoCallbackDoes(run, name, args, context, scope);
      return result;
    } finally {
      if (scope.awaitingInput && needsInput(result)) {
        const round = { tool: name, arguments: args, requestState: result?.requestState };
        await this.#pausedCalls.pause(scope.awaitingInput, round);
      } else {
        await scope.awaitingInput?.abandon();
      }
    }
  }

  /** Charges a call of a task tool, which has no callback to wrap, and one that the SDK rejects. */
  async #chargeIfNoCallbackDoes(
    run: () => Promise<ToolResult>,
    name: string,
    args: unknown,
    context: object,
    scope: RequestScope,
  ): Promise<ToolResult> {
    const tool = this.server._registeredTools?.[name];
    const charge = async (input: Record<string, unknown> | undefined, answer: () => Promise<ToolResult>) => {
      const check = await this.#describe(name, tool, input, context, scope.intentArgument);
      return new ToolCall(this.weir, check, false).serve(answer, readContext(context).signal);
    };
    if (typeof tool?.handler === "object") {
      return charge({ ...(args as object | undefined) }, run);
    }
    const running = run();
    await running.catch(() => {});
    return scope.reachedTool ? running : charge(undefined, () => running);
  }

  async #runTool(name: string, tool: RegisteredTool, callback: ToolCallback, args: unknown[]): Promise<ToolResult> {
    const context = args.at(-1) as object; // A tool without an input schema gets nothing else.
    const input = (args.length > 1 ? args[0] : {}) as Record<string, unknown>;
    const scope = requestScope.getStore() ?? {};
    scope.reachedTool = true;
    const check = await this.#describe(name, tool, input, context, scope.intentArgument);
    const fresh = new ToolCall(this.weir, check, this.options.tools?.[name]?.broadcasts ?? false);
    // For a client on an older protocol, the SDK fetches the input itself and calls again within one request.
    const call =
      scope.awaitingInput ?? (scope.continues ? await this.#pausedCalls.resume(fresh, scope.continues) : fresh);
    scope.awaitingInput = undefined;
    runningCalls.set(context, call);
    const { signal } = readContext(context);
    const run = async () => callback(...args) as ToolResult;
    const result = await call.serve(
      this.options.reportLoad ? () => this.#runAndReport(run, call, signal) : run,
      signal,
    );
    if (needsInput(result)) {
      scope.awaitingInput = call;
    }
    return result;
  }

  /** A tool that its caller cancelled has not failed, and one whose broadcast was refused says nothing of load. */
  async #runAndReport(run: () => Promise<ToolResult>, call: ToolCall, cancelled: AbortSignal): Promise<ToolResult> {
    const started = performance.now();
    let failed = true;
    try {
      const result = await run();
      failed = result?.isError === true;
      return result;
    } finally {
      if (!call.refused) {
        this.weir.reportCall(this.options.service ?? "", performance.now() - started, failed && !cancelled.aborted);
      }
    }
  }

  /** A call without an input is one that the SDK has rejected, and reserves none of its tool's units. */
  async #describe(
    name: string,
    tool: RegisteredTool | undefined,
    input: Record<string, unknown> | undefined,
    context: object,
    intentArgument: string | undefined,
  ): Promise<Check> {
    const { resource, operation, units, model } = this.options.tools?.[name] ?? {};
    const identity = await this.#describeCaller(context);
    const check: Check = {
      ...identity,
      resource: resource ?? `mcp.tool.${Buffer.byteLength(name) > maxToolNameBytes ? "unknown" : name}`,
      operation: operation ?? (tool?.annotations?.readOnlyHint ? "read" : "write"),
      intent: identity.intent ?? (readContext(context).metaIntent || intentArgument),
      units: { ...identity.units, ...(input && (typeof units === "function" ? units(input) : units)) },
    };
    if (model && input) {
      check.attrs = { ...check.attrs, model };
      check.units = hasTokens(check.units) ? check.units : { ...check.units, tokens: 0 };
    }
    if (!warnedOfNoIdentity && (check.api_key ?? check.user ?? check.token ?? check.tenant ?? check.ip) === undefined) {
      warnedOfNoIdentity = true;
      console.warn(
        "a tool call has neither an identity nor an address, so no limit per caller applies: " +
          "verify a bearer token, or serve the request inside withAddress",
      );
    }
    return check;
  }

  async #describeCaller(context: object): Promise<Partial<Check>> {
    const identity = await this.#identify(context);
    return {
      ...identity,
      service: identity.service ?? this.options.service,
      ip: identity.ip ?? clientAddress.getStore(),
    };
  }

  async #identify(context: object): Promise<Partial<Check>> {
    return (this.options.identify ?? identifyByToken)(readContext(context).caller);
  }

  /** A caller whom the application refuses to identify is no agent. Its tool calls still get that error. */
  #comesFromAgent(context: object): Promise<boolean> {
    return this.#identify(context).then(isAgent, () => false);
  }
}

/** A handler as the SDK stored it, without the charge that looking it up adds. */
function ownHandler(handlers: Map<string, RequestHandler>, method: string): RequestHandler | undefined {
  return Map.prototype.get.call(handlers, method);
}
