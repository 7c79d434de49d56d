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

/** @internal */
export function identifyByToken({ token, overHttp }: Caller): Partial<Check> {
  return token || overHttp ? fromToken(token) : { user: "local" };
}

interface SdkRequest {
  _meta?: { intent?: unknown };
  signal: AbortSignal;
  inputResponses?: object;
  requestState?: () => unknown;
}

type Version1Context = SdkRequest & { authInfo?: VerifiedToken; requestInfo?: object };
type Version2Context = { mcpReq: SdkRequest; http?: { authInfo?: VerifiedToken; req?: object } };

interface RequestFacts {
  caller: Caller;
  metaIntent: string | undefined;
  signal: AbortSignal;
  requestState: unknown;
  hasInputResponses: boolean;
}

/**
 * Reads the context that a handler gets from either version of the SDK.
 * @internal
 */
export function readContext(context: object): RequestFacts {
  const given = context as Version1Context | Version2Context;
  const { request, token, httpRequest } =
    "mcpReq" in given
      ? { request: given.mcpReq, token: given.http?.authInfo, httpRequest: given.http?.req }
      : { request: given, token: given.authInfo, httpRequest: given.requestInfo };
  const intent = request._meta?.intent;
  return {
    caller: { token, overHttp: httpRequest !== undefined, context },
    metaIntent: typeof intent === "string" ? intent.trim() : undefined,
    signal: request.signal,
    requestState: request.requestState?.(),
    hasInputResponses: Object.keys(request.inputResponses ?? {}).length > 0,
  };
}
