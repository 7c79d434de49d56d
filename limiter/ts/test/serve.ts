import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { connect, type NatsConnection } from "@nats-io/transport-node";
import { Weir } from "weir-client";

export interface Service {
  url: string;
  nc: NatsConnection;
  /** Its time-out is so long that a busy machine does not make it fail open. */
  weir: Weir;
  stop(): Promise<void>;
}

/** Runs a real `weir serve` on loopback. */
export async function serve(policy: string, ...flags: string[]): Promise<Service> {
  const dir = await mkdtemp(join(tmpdir(), "weir-test-"));
  await writeFile(join(dir, "policy.yaml"), policy);
  const args = ["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--policy=policy.yaml", "--log-level=error"];
  const program = fileURLToPath(new URL("weir", import.meta.url));
  const child = spawn(program, [...args, ...flags], { cwd: dir, env: {}, stdio: ["ignore", "pipe", "inherit"] });
  const exited = once(child, "exit");
  process.once("exit", () => child.kill());
  for await (const line of createInterface(child.stdout)) {
    const url = /nats:\/\/[\d.:]+/.exec(line)?.[0];
    if (url) {
      const nc = await connect({ servers: url });
      const stop = async () => {
        await nc.close();
        child.kill();
        await exited;
        await rm(dir, { recursive: true });
      };
      return { url, nc, weir: new Weir(nc, { timeoutMs: 60_000 }), stop };
    }
  }
  throw new Error("weir serve ended before it was ready");
}

export async function eventually(what: string, holds: () => boolean | Promise<boolean>): Promise<void> {
  for (const deadline = Date.now() + 60_000; !(await holds()); await sleep(10)) {
    if (Date.now() > deadline) {
      throw new Error(`gave up waiting for ${what}`);
    }
  }
}
