import { createHash } from "node:crypto";
import type { Check } from "./messages.js";

/** The SDK's AuthInfo. */
export interface VerifiedToken {
  token: string;
  clientId: string;
  scopes: string[];
  extra?: Record<string, unknown> | undefined;
}

/** What is known of whoever makes a tool call. */
export interface Caller {
  token: VerifiedToken | undefined;
  overHttp: boolean;
  /** The last argument of the tool's callback, as the SDK gave it. */
  context: object;
}

/**
 * The identity in a verified token: its scopes, and from its `extra` the entries "sub" (the user),
 * "tenant", "tier", "api_key" and "jti". Without a "jti", a hash stands for the token.
 */
export function fromToken(verified: VerifiedToken | undefined): Partial<Check> {
  if (!verified) {
    return {};
  }
  const claim = (name: string): string | undefined => String(verified.extra?.[name] ?? "") || undefined;
  return {
    user: claim("sub"),
    tenant: claim("tenant"),
    tier: claim("tier"),
    api_key: claim("api_key"),
    token: claim("jti") ?? createHash("sha256").update(verified.token).digest("hex").slice(0, 16),
    scopes: verified.scopes,
  };
}

interface Request {
  _meta?: { intent?: unknown };
  signal: AbortSignal;
}

type Version1 = Request & { authInfo?: VerifiedToken; requestInfo?: object };
type Version2 = { mcpReq: Request; http?: { authInfo?: VerifiedToken; req?: object } };

/** @internal */
export function readContext(context: object): { caller: Caller; intent: string | undefined; signal: AbortSignal } {
  const given = context as Version1 | Version2;
  const [request, token, http] =
    "mcpReq" in given
      ? [given.mcpReq, given.http?.authInfo, given.http?.req]
      : [given, given.authInfo, given.requestInfo];
  const intent = request._meta?.intent;
  return {
    caller: { token, overHttp: http !== undefined, context },
    intent: typeof intent === "string" ? intent.trim() : undefined,
    signal: request.signal,
  };
}
