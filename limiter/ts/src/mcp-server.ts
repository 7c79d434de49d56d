import { AsyncLocalStorage } from "node:async_hooks";
import type { Weir } from "./client.js";
import type { LimitOptions } from "./mcp.js";
import { needsInput, ToolCall, type ToolResult } from "./mcp-call.js";
import { identifyByToken, readContext } from "./mcp-caller.js";
import { declareIntent, type InputSchema, isAgent, type ToolList, takeIntent } from "./mcp-intent.js";
import { PausedCalls, type Round } from "./mcp-rounds.js";
import type { Check } from "./messages.js";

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
const pausedCallsByClient = new WeakMap<Weir, PausedCalls>();
let warnedOfNoIdentity = false;

/**
 * Limits one server. It wraps each tool's callback, where the call is charged, and also the handlers of
 * tools/list and tools/call, which see what is sent before the SDK validates it.
 */
export class LimitedServer {
  readonly #pausedCalls: PausedCalls;
  #handlersAreWrapped = false;

  constructor(
    private readonly server: McpServer,
    private readonly weir: Weir,
    private readonly options: LimitOptions,
  ) {
    this.#pausedCalls = pausedCallsByClient.get(weir) ?? new PausedCalls();
    pausedCallsByClient.set(weir, this.#pausedCalls);
  }

  /** Limits the tools that the server has, and those that it is given later. */
  install(): void {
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
    const list = handlers?.get("tools/list");
    const call = handlers?.get("tools/call");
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
      result = (await requestScope.run(scope, () => handle(request, context))) as ToolResult;
      return result;
    } finally {
      if (scope.awaitingInput && needsInput(result)) {
        const round = { tool: name, arguments: args, requestState: result?.requestState };
        this.#pausedCalls.pause(scope.awaitingInput, round);
      } else {
        await scope.awaitingInput?.abandon();
      }
    }
  }

  async #runTool(name: string, tool: RegisteredTool, callback: ToolCallback, args: unknown[]): Promise<ToolResult> {
    const context = args.at(-1) as object; // A tool without an input schema gets nothing else.
    const input = (args.length > 1 ? args[0] : {}) as Record<string, unknown>;
    const scope = requestScope.getStore() ?? {};
    const check = await this.#describe(name, tool, input, context, scope.intentArgument);
    // For a client on an older protocol, the SDK fetches the input itself and calls again within one request.
    const call =
      scope.awaitingInput ??
      (scope.continues && this.#pausedCalls.resume(check, scope.continues)) ??
      new ToolCall(this.weir, check, this.options.tools?.[name]?.broadcasts ?? false);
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

  /** A tool that ends early because its caller cancelled, or its broadcast was refused, has not failed. */
  async #runAndReport(run: () => Promise<ToolResult>, call: ToolCall, cancelled: AbortSignal): Promise<ToolResult> {
    const started = performance.now();
    let failed = true;
    try {
      const result = await run();
      failed = result?.isError === true;
      return result;
    } finally {
      const excused = cancelled.aborted || call.refused;
      this.weir.reportCall(this.options.service ?? "", performance.now() - started, failed && !excused);
    }
  }

  async #describe(
    name: string,
    tool: RegisteredTool,
    input: Record<string, unknown>,
    context: object,
    intentArgument: string | undefined,
  ): Promise<Check> {
    const { resource, operation, units } = this.options.tools?.[name] ?? {};
    const identity = await this.#identify(context);
    const check: Check = {
      ...identity,
      resource: resource ?? `mcp.tool.${name}`,
      operation: operation ?? (tool.annotations?.readOnlyHint ? "read" : "write"),
      service: identity.service ?? this.options.service,
      ip: identity.ip ?? clientAddress.getStore(),
      intent: identity.intent ?? (readContext(context).metaIntent || intentArgument),
      units: { ...identity.units, ...(typeof units === "function" ? units(input) : units) },
    };
    if (!warnedOfNoIdentity && (check.api_key ?? check.user ?? check.token ?? check.tenant ?? check.ip) === undefined) {
      warnedOfNoIdentity = true;
      console.warn(
        "a tool call has neither an identity nor an address, so no limit per caller applies: " +
          "verify a bearer token, or serve the request inside withAddress",
      );
    }
    return check;
  }

  async #identify(context: object): Promise<Partial<Check>> {
    return (this.options.identify ?? identifyByToken)(readContext(context).caller);
  }

  /** A caller whom the application refuses to identify is no agent. Its tool calls still get that error. */
  #comesFromAgent(context: object): Promise<boolean> {
    return this.#identify(context).then(isAgent, () => false);
  }
}
