// A model can set only a call's arguments, whereas _meta is set by the program that hosts it. So an AI
// agent is offered one more argument, "intent", which the tool need not know of.
import type { Check } from "./messages.js";

const intentPattern = "^[A-Za-z0-9_.-]{1,64}$";

const intentProperty = {
  type: "string",
  pattern: intentPattern,
  description: "A short code for why you make this call, such as fix.typo. Give it when the call changes something.",
};

interface JsonSchema {
  properties?: object;
}

/** A page of tools/list. */
export interface ToolList {
  tools: { inputSchema: JsonSchema }[];
  cacheScope?: string;
}

/** A tool's input schema as it was registered: one of Zod's, or any other Standard Schema. */
export interface InputSchema {
  shape?: object;
  "~standard"?: { jsonSchema?: { input(options: { target: string }): JsonSchema } };
}

export function isAgent(identity: Partial<Check>): boolean {
  return identity.scopes?.includes("mcp.ai_agent") ?? false;
}

/** Returns a copy of the page in which each tool has the intent argument. A tool's own stays as it is. */
export function declareIntent(page: ToolList): ToolList {
  const tools = page.tools.map((tool) => {
    const own = tool.inputSchema.properties ?? {};
    const properties = "intent" in own ? own : { ...own, intent: intentProperty };
    return { ...tool, inputSchema: { ...tool.inputSchema, properties } };
  });
  return { ...page, tools, cacheScope: "private" }; // The page is no longer the same for every caller.
}

/**
 * Splits an agent's arguments into its intent and what the tool is to be given. If the tool has an
 * argument of that name itself, it keeps it, and that serves as the intent only when it has the form of one.
 */
export function takeIntent(
  given: Record<string, unknown>,
  schema: InputSchema | undefined,
): { intent: string | undefined; forTool: Record<string, unknown> } {
  const { intent: argument, ...others } = given;
  const intent = typeof argument === "string" ? argument.trim() : undefined;
  const declared = schema?.shape ?? schema?.["~standard"]?.jsonSchema?.input({ target: "draft-2020-12" }).properties;
  if (declared && "intent" in declared) {
    return { intent: intent?.match(intentPattern) ? intent : undefined, forTool: given };
  }
  return { intent, forTool: others };
}
