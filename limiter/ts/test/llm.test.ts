// The official SDKs of OpenAI and Anthropic call stand-ins through the gateway's proxy. No real provider is called.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { after, test } from "node:test";
import { isDeepStrictEqual } from "node:util";
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";
import { type Entry, ledger, prompt, provide, word } from "./providers.js";
import { eventually, serve } from "./serve.js";

async function listen(server: Server): Promise<string> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

const today = () => new Date().toISOString().slice(0, 10);
const firstOfMonth = today().replace(/\d+$/, "01");

const upstream = createServer((request, response) => void provide(request, response));
const placeholder = createServer();
const proxy = await listen(placeholder);
await once(placeholder.close(), "close");

// The provider is told of a budget for a day, and ends the reply by itself. Weir cuts off a stream under a shorter one.
const { nc, stop } = await serve(
  `
prices:
  "gpt-5*": {input: 1.25, cached_input: 0.125, cache_write: 1.5, output: 10}
  "claude-*": {input: 3, cached_input: 0.3, cache_write: 3.75, output: 15}
  "text-embedding-*": {input: 0.02}
gateway:
  routes:
    - {path: /v1/, llm: true, upstream: "http://${await listen(upstream)}", fields: {user: header.X-User, tenant: header.X-Tenant}}
rules:
  - {name: daily, match: {user: "small-*"}, per: [user], unit: tokens, algorithm: sliding_log, limit: 200/day}
  - {name: burst, match: {tenant: cut}, per: [user], unit: tokens, algorithm: sliding_log, limit: 200/30m}
  - {name: hurry, match: {user: "hasty-*"}, per: [user], algorithm: sliding_log, limit: 1/second}
  - {name: spend, per: [tenant], unit: microusd, algorithm: fixed_window, limit: $20/month, meter: true}
  - {name: tokens, per: [tenant], unit: tokens, algorithm: fixed_window, limit: unlimited, meter: true}
`,
  `--proxy=${proxy}`,
);
after(async () => {
  upstream.close().closeAllConnections();
  await stop();
});
await eventually("the proxy", () => fetch(`http://${proxy}/v1/models`).then(Boolean, () => false));

/** Both SDKs as one user has them, with a count of the requests that they send. */
function clients(user: string, words: number, tenant = "acme") {
  const sent = { requests: 0 };
  const options = {
    apiKey: "no key",
    defaultHeaders: { "X-User": user, "X-Tenant": tenant, "X-Words": String(words) },
    fetch: (...args: Parameters<typeof fetch>) => {
      sent.requests++;
      return fetch(...args);
    },
  };
  const openai = new OpenAI({ ...options, baseURL: `http://${proxy}/v1` });
  return { sent, openai, anthropic: new Anthropic({ ...options, baseURL: `http://${proxy}` }) };
}
type Clients = ReturnType<typeof clients>;

const messages = [{ role: "user" as const, content: "Say cat." }];
const chat = { model: "gpt-5", messages };
const question = { model: "gpt-5", input: "Say cat." };
const message = { model: "claude-x", max_tokens: 8000, messages };
const tools: OpenAI.ChatCompletionTool[] = [{ type: "function", function: { name: "pet" } }];

/** A reply's text, and whether its SDK says that it ran out of tokens. */
type Reply = [text: string, ranOut: boolean];

function ofChat({ choices: [choice] }: OpenAI.ChatCompletion): Reply {
  const tool = choice?.message.tool_calls?.[0];
  const text = tool?.type === "function" ? tool.function.arguments : choice?.message.content;
  return [text ?? "", choice?.finish_reason === "length"];
}

function ofResponse({ output: [item], incomplete_details }: OpenAI.Responses.Response): Reply {
  const part = item?.type === "message" ? item.content[0] : undefined;
  return [part?.type === "output_text" ? part.text : "", incomplete_details?.reason === "max_output_tokens"];
}

function ofMessage({ content: [block], stop_reason }: Anthropic.Message): Reply {
  return [block?.type === "text" ? block.text : "", stop_reason === "max_tokens"];
}

const ways: Record<string, (c: Clients) => Promise<Reply>> = {
  chat: (c) => c.openai.chat.completions.create(chat).then(ofChat),
  response: (c) => c.openai.responses.create(question).then(ofResponse),
  message: (c) => c.anthropic.messages.create(message).then(ofMessage),
  "streamed-chat": (c) => c.openai.chat.completions.stream(chat).finalChatCompletion().then(ofChat),
  "streamed-tool": (c) =>
    c.openai.chat.completions
      .stream({ ...chat, tools })
      .finalChatCompletion()
      .then(ofChat),
  "streamed-response": (c) => c.openai.responses.stream(question).finalResponse().then(ofResponse),
  "streamed-message": (c) => c.anthropic.messages.stream(message).finalMessage().then(ofMessage),
};

for (const [name, ask] of Object.entries(ways)) {
  const sdk = name.endsWith("message") ? Anthropic : OpenAI;

  test(`a ${name} is served whole`, async () => {
    assert.deepEqual(await ask(clients("ada", 130)), [word.repeat(130), false]);
  });

  test(`a ${name} ends with the budget, and the next is refused without a retry`, async () => {
    const c = clients(`small-${name}`, 5000);
    const [text, ranOut] = await ask(c);
    assert.ok(ranOut && text.length > 180 * word.length && text.length < 200 * word.length, `got ${text.length}`);
    await assert.rejects(ask(c), (error) => {
      assert.ok(error instanceof sdk.RateLimitError);
      assert.match(error.message, /Rule daily allows you 200 tokens per day, with 0 left.*Try again in 2[34] hours/);
      assert.equal(error.type, sdk === OpenAI ? "insufficient_quota" : "rate_limit_error");
      return true;
    });
    assert.equal(c.sent.requests, 2);
  });

  if (name.startsWith("streamed")) {
    test(`a ${name} is cut off as its provider would end it, and cancelled there`, async () => {
      const [text, ranOut] = await ask(clients(name, 5000, "cut"));
      assert.ok(ranOut && text.length > 180 * word.length && text.length < 200 * word.length, `got ${text.length}`);
      await eventually("the provider to see the call end", () => ledger.at(-1)?.cancelled === true);
    });
  }
}

test("a stream has its usage only if it asks for that", async () => {
  for (const include_usage of [false, true]) {
    const usages = [];
    const body = { ...chat, stream: true as const, stream_options: { include_usage } };
    for await (const chunk of await clients("ada", 3).openai.chat.completions.create(body)) {
      if (chunk.choices.length === 0) usages.push(chunk.usage?.completion_tokens);
    }
    assert.deepEqual(usages, include_usage ? [3] : []);
  }
});

test("embeddings are served, and reads pass when the budget is spent", async () => {
  const body = { model: "text-embedding-3", input: "cat", encoding_format: "float" as const };
  assert.deepEqual((await clients("ada", 0).openai.embeddings.create(body)).data[0]?.embedding, [0.5, 1]);
  const { openai, anthropic } = clients("small-chat", 0);
  await assert.rejects(openai.embeddings.create(body), OpenAI.RateLimitError);
  assert.equal((await openai.models.list()).data.length, 1);
  assert.equal((await anthropic.messages.countTokens({ model: "claude-x", messages })).input_tokens, 40);
});

test("the SDKs sit out a short wait by themselves", async () => {
  const both = ["chat", "message"].map(async (name) => {
    const c = clients(`hasty-${name}`, 1);
    assert.deepEqual(await Promise.all([ways[name]?.(c), ways[name]?.(c)]), Array(2).fill([word, false]));
  });
  await Promise.all(both);
});

test("what cannot be counted or priced is refused with its cause", async () => {
  const { openai, anthropic } = clients("ada", 1);
  const before = ledger.length;
  await assert.rejects(openai.images.generate({ prompt: "a cat" }), { status: 403, message: /cannot count/ });
  await assert.rejects(anthropic.messages.batches.create({ requests: [] }), { status: 403, type: "permission_error" });
  await assert.rejects(openai.responses.create({ ...question, background: true }), {
    status: 400,
    message: /background/,
  });
  await assert.rejects(openai.chat.completions.create({ ...chat, model: "llama" }), { status: 403, message: /llama/ });
  assert.equal(ledger.length, before);
});

/** The stand-ins' bill for a call in microusd, from prices in thousandths of that. */
function cost({ model, output }: Entry): number {
  const [fresh, cached, written, each] =
    model === "gpt-5" ? [1250, 125, 1500, 10_000] : model === "claude-x" ? [3000, 300, 3750, 15_000] : [20, 20, 20, 0];
  return Math.ceil((prompt.fresh * fresh + prompt.cached * cached + prompt.written * written + output * each) / 1000);
}

test("the month's report equals the stand-ins' tally", async () => {
  const entries = ledger.filter(({ tenant }) => tenant === "acme");
  const sum = (of: (entry: Entry) => number) => entries.reduce((total, entry) => total + of(entry), 0);
  const tally = { spend: sum(cost), tokens: sum(({ output }) => 40 + output) };
  assert.equal(entries.length, 21);
  let reported = {};
  await eventually("the report", async () => {
    const request = JSON.stringify({ tenant: "acme", from: firstOfMonth, to: today() });
    const reply = await nc.request("ratelimit.v1.admin.usage.report", request, { timeout: 60_000 });
    const { rows = [] } = reply.json<{ rows?: { rule: string; used: number }[] }>();
    reported = Object.fromEntries(rows.map(({ rule, used }) => [rule, used]));
    return isDeepStrictEqual(reported, tally);
  }).finally(() => assert.deepEqual(reported, tally));
});
