// Stand-ins for OpenAI and Anthropic. All that they send has the types of those providers' own SDKs.
import type { IncomingMessage, ServerResponse } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { gzipSync } from "node:zlib";
import type Anthropic from "@anthropic-ai/sdk";
import type OpenAI from "openai";

/** Every prompt has these tokens, by the stand-ins' count. */
export const prompt = { fresh: 12, cached: 20, written: 8 };
const input = prompt.fresh + prompt.cached + prompt.written;

/** What one call has used so far. */
export interface Entry {
  tenant: string;
  model: string;
  output: number;
  /** The caller hung up before the reply had ended. */
  cancelled: boolean;
}

export const ledger: Entry[] = [];

/** A reply is this word, once for each token. The header X-Words says how many the model has to say. */
export const word = " cat";

class Call {
  readonly entry: Entry;
  readonly words: number;
  readonly ranOut: boolean;

  constructor(
    readonly request: IncomingMessage,
    readonly response: ServerResponse,
    model: string,
    limit?: number | null,
  ) {
    const wanted = Number(request.headers["x-words"] ?? 5);
    this.words = Math.min(wanted, limit ?? wanted);
    this.ranOut = this.words < wanted;
    this.entry = { tenant: String(request.headers["x-tenant"]), model, output: 0, cancelled: false };
    ledger.push(this.entry);
    response.once("close", () => {
      this.entry.cancelled = !response.writableEnded;
    });
  }

  get text(): string {
    return word.repeat(this.words);
  }

  /** Answers in one piece, compressed whether or not that was asked for. */
  answer<Body>(body: Body, output = this.words): void {
    this.entry.output = output;
    this.response.writeHead(200, { "content-type": "application/json", "content-encoding": "gzip" });
    this.response.end(gzipSync(JSON.stringify(body)));
  }

  send<Event extends object>(event: Event): void {
    if (!this.response.headersSent) this.response.writeHead(200, { "content-type": "text/event-stream" });
    this.response.write(`${"type" in event ? `event: ${event.type}\n` : ""}data: ${JSON.stringify(event)}\n\n`);
  }

  async eachWord(write: () => void): Promise<void> {
    while (this.entry.output < this.words && !this.entry.cancelled) {
      this.entry.output++;
      write();
      await sleep(1);
    }
  }
}

async function chat(body: OpenAI.ChatCompletionCreateParams, call: Call): Promise<void> {
  const head = { id: "chatcmpl-1", created: 1_800_000_000, model: body.model };
  const finish_reason = call.ranOut ? "length" : "stop";
  const usage: OpenAI.CompletionUsage = {
    prompt_tokens: input,
    completion_tokens: call.words,
    total_tokens: input + call.words,
    prompt_tokens_details: { cached_tokens: prompt.cached, cache_write_tokens: prompt.written },
    completion_tokens_details: { reasoning_tokens: 0 },
  };
  if (!body.stream) {
    const message = { role: "assistant", content: call.text, refusal: null } as const;
    const choices: OpenAI.ChatCompletion.Choice[] = [{ index: 0, message, finish_reason, logprobs: null }];
    return call.answer<OpenAI.ChatCompletion>({ ...head, object: "chat.completion", choices, usage });
  }
  const send = (rest: Pick<OpenAI.ChatCompletionChunk, "choices" | "usage">) =>
    call.send<OpenAI.ChatCompletionChunk>({ ...head, object: "chat.completion.chunk", ...rest });
  const change = (delta: OpenAI.ChatCompletionChunk.Choice.Delta) =>
    send({ choices: [{ index: 0, delta, finish_reason: null }] });
  if (body.tools) {
    change({ role: "assistant", tool_calls: [{ index: 0, id: "c", type: "function", function: { name: "pet" } }] });
    await call.eachWord(() => change({ tool_calls: [{ index: 0, function: { arguments: word } }] }));
  } else {
    change({ role: "assistant", content: "" });
    await call.eachWord(() => change({ content: word }));
  }
  send({ choices: [{ index: 0, delta: {}, finish_reason }] });
  if (body.stream_options?.include_usage) send({ choices: [], usage });
  call.response.end("data: [DONE]\n\n");
}

async function responses(body: OpenAI.Responses.ResponseCreateParams, call: Call): Promise<void> {
  const part: OpenAI.Responses.ResponseOutputText = { type: "output_text", text: "", annotations: [] };
  const item: OpenAI.Responses.ResponseOutputMessage = {
    type: "message",
    id: "msg_1",
    role: "assistant",
    status: "in_progress",
    content: [],
  };
  const begun: OpenAI.Responses.Response = {
    id: "resp_1",
    object: "response",
    created_at: 1_800_000_000,
    model: String(body.model),
    status: "in_progress",
    output: [],
    output_text: "",
    error: null,
    incomplete_details: null,
    instructions: null,
    metadata: null,
    parallel_tool_calls: true,
    temperature: 1,
    top_p: 1,
    tool_choice: "auto",
    tools: [],
  };
  const ended: OpenAI.Responses.Response = {
    ...begun,
    status: call.ranOut ? "incomplete" : "completed",
    incomplete_details: call.ranOut ? { reason: "max_output_tokens" } : null,
    output: [{ ...item, status: "completed", content: [{ ...part, text: call.text }] }],
    usage: {
      input_tokens: input,
      output_tokens: call.words,
      total_tokens: input + call.words,
      input_tokens_details: { cached_tokens: prompt.cached, cache_write_tokens: prompt.written },
      output_tokens_details: { reasoning_tokens: 0 },
    },
  };
  if (!body.stream) return call.answer(ended);
  let sent = 0;
  const send = (event: OpenAI.Responses.ResponseStreamEvent) => call.send(event);
  const place = { item_id: item.id, output_index: 0, content_index: 0 };
  send({ type: "response.created", sequence_number: sent++, response: begun });
  send({ type: "response.output_item.added", sequence_number: sent++, output_index: 0, item });
  send({ type: "response.content_part.added", sequence_number: sent++, ...place, part });
  await call.eachWord(() =>
    send({ type: "response.output_text.delta", sequence_number: sent++, ...place, delta: word, logprobs: [] }),
  );
  send({ type: call.ranOut ? "response.incomplete" : "response.completed", sequence_number: sent, response: ended });
  call.response.end();
}

async function messages(body: Anthropic.MessageCreateParams, call: Call): Promise<void> {
  const counts: Anthropic.MessageDeltaUsage & { input_tokens: number } = {
    input_tokens: prompt.fresh,
    cache_read_input_tokens: prompt.cached,
    cache_creation_input_tokens: prompt.written,
    output_tokens: call.words,
    output_tokens_details: null,
    server_tool_use: null,
  };
  const end: Anthropic.RawMessageDeltaEvent.Delta = {
    stop_reason: call.ranOut ? "max_tokens" : "end_turn",
    stop_sequence: null,
    stop_details: null,
    container: null,
  };
  const block: Anthropic.TextBlock = { type: "text", text: call.text, citations: null };
  const message: Anthropic.Message = {
    id: "msg_1",
    type: "message",
    role: "assistant",
    model: body.model,
    content: [block],
    diagnostics: null,
    ...end,
    usage: { ...counts, cache_creation: null, inference_geo: null, service_tier: "standard", speed: null },
  };
  if (!body.stream) return call.answer(message);
  const send = (event: Anthropic.RawMessageStreamEvent) => call.send(event);
  const usage = { ...message.usage, output_tokens: 1 };
  send({ type: "message_start", message: { ...message, content: [], stop_reason: null, usage } });
  send({ type: "content_block_start", index: 0, content_block: { ...block, text: "" } });
  await call.eachWord(() => send({ type: "content_block_delta", index: 0, delta: { type: "text_delta", text: word } }));
  send({ type: "content_block_stop", index: 0 });
  send({ type: "message_delta", delta: end, usage: counts });
  send({ type: "message_stop" });
  call.response.end();
}

export async function provide(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const begin = (model: unknown, limit?: number | null) => new Call(request, response, String(model), limit);
  const free = <Body>(body: Body) =>
    void response.writeHead(200, { "content-type": "application/json" }).end(JSON.stringify(body));
  switch (request.url) {
    case "/v1/chat/completions": {
      const body = (await json(request)) as OpenAI.ChatCompletionCreateParams;
      return chat(body, begin(body.model, body.max_completion_tokens ?? body.max_tokens));
    }
    case "/v1/responses": {
      const body = (await json(request)) as OpenAI.Responses.ResponseCreateParams;
      return responses(body, begin(body.model, body.max_output_tokens));
    }
    case "/v1/messages": {
      const body = (await json(request)) as Anthropic.MessageCreateParams;
      return messages(body, begin(body.model, body.max_tokens));
    }
    case "/v1/embeddings": {
      const { model } = (await json(request)) as OpenAI.EmbeddingCreateParams;
      const data: OpenAI.Embedding[] = [{ object: "embedding", index: 0, embedding: [0.5, 1] }];
      const usage = { prompt_tokens: input, total_tokens: input };
      return begin(model).answer<OpenAI.CreateEmbeddingResponse>({ object: "list", model, data, usage }, 0);
    }
    case "/v1/messages/count_tokens":
      return free<Anthropic.MessageTokensCount>({ input_tokens: input });
    default:
      return free<{ data: OpenAI.Model[] }>({ data: [{ id: "gpt-5", object: "model", created: 0, owned_by: "" }] });
  }
}
