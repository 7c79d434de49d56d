import type { Decision } from "./messages.js";

/** The part of an official NATS client's connection that Weir uses. */
export interface Connection {
  readonly info?: { max_payload: number } | undefined;
  request(subject: string, payload: Uint8Array, options: { timeout: number }): Promise<{ data: Uint8Array }>;
  /** Only load reports need it. */
  publish?(subject: string, payload: Uint8Array): void;
  /** Only the replicas of an MCP server need these two, to hand each other the calls that wait for input. */
  subscribe?(
    subject: string,
    options: { queue: string; callback(error: Error | null, request: { respond(answer: Uint8Array): unknown }): void },
  ): { unsubscribe(): void };
  flush?(): Promise<void>;
}

/** `unavailable` also stands for a request that Weir did not answer. */
export type ErrorCode = "bad_request" | "too_large" | "unknown_id" | "queue_full" | "invalid_key" | "unavailable";

/** Says why a request could not be judged. A refusal is a decision, not an error. */
export class WeirError extends Error {
  override readonly name = "WeirError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function hasCode(error: unknown, code: ErrorCode): error is WeirError {
  return error instanceof WeirError && error.code === code;
}

/**
 * Writes a request as JSON. It throws for NaN and Infinity, which JSON would write as null. Weir reads null as
 * an absent amount, so a limit would be skipped.
 */
export function encode(request: object): string {
  // Looking at each value doubles the cost, so that is done only when one may be at fault.
  try {
    const json = JSON.stringify(request);
    return json.includes("null") ? encodeCarefully(request) : json;
  } catch {
    return encodeCarefully(request);
  }
}

function encodeCarefully(request: object): string {
  return JSON.stringify(request, (field, value: unknown) => {
    if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) {
      throw new WeirError("bad_request", `${field}: the ${typeof value} ${value} cannot be written in JSON`);
    }
    return value;
  });
}

/** Sends one request, and returns its reply or throws a WeirError. */
export async function exchange(nc: Connection, subject: string, json: string, timeout: number): Promise<unknown> {
  const payload = new TextEncoder().encode(json);
  if (payload.length > (nc.info?.max_payload ?? Number.POSITIVE_INFINITY)) {
    throw new WeirError("too_large", `the request of ${payload.length} bytes is past the max_payload of NATS`);
  }
  let reply: unknown;
  try {
    const message = await nc.request(`ratelimit.v1.${subject}`, payload, { timeout });
    reply = JSON.parse(new TextDecoder().decode(message.data));
  } catch (cause) {
    throw new WeirError("unavailable", `cannot reach Weir: ${cause}`, { cause });
  }
  return throwIfError(reply);
}

export function throwIfError(reply: unknown): unknown {
  const error = (reply as { error?: { code: ErrorCode; message: string } } | null)?.error;
  if (error) {
    throw new WeirError(error.code, error.message);
  }
  return reply;
}

export function asDecision(reply: unknown): Decision {
  if (typeof (reply as Partial<Decision> | null | undefined)?.allowed !== "boolean") {
    throw new WeirError("unavailable", "cannot reach Weir: the reply is not a decision");
  }
  return reply as Decision;
}
