/** What a front end shows. Each change makes a new object, so two states can be compared by identity. */
export interface LimitState {
  /** Counts down to 0. Disable buttons meanwhile. */
  readonly secondsToWait: number;
  /** Refusals in a row. Requests that were in flight together count once. */
  readonly refusals: number;
}

/** Its functions need no `this`, and fit React's `useSyncExternalStore(api.subscribe, api.state)`. */
export interface LimitedFetch {
  /** The usual fetch. It returns a refusal like any other response, and repeats nothing. */
  readonly fetch: typeof fetch;
  readonly state: () => LimitState;
  /** Calls the listener on each change, so once a second during a wait. Returns a function that stops that. */
  readonly subscribe: (listener: (state: LimitState) => void) => () => void;
}

/**
 * Wraps fetch, and watches for a 429, or a 503 with Retry-After. The wait is that header's, and otherwise
 * 1 s, doubling with each refusal, with up to 50% added and a cap of 60 s.
 */
export function limitedFetch(send: typeof fetch = (input, init) => fetch(input, init)): LimitedFetch {
  const listeners = new Set<(state: LimitState) => void>();
  let state: LimitState = { secondsToWait: 0, refusals: 0 };
  let waitUntil = 0;
  // This rises with each refusal that is counted. A request that was sent before the latest one was in flight
  // together with it, so its answer neither adds to the refusals nor clears them.
  let refusalNumber = 0;
  let countdown: ReturnType<typeof setTimeout> | undefined;

  /** Brings the state up to date, tells the listeners of any change, and sets the timer for the next second. */
  function refresh(refusals = state.refusals): void {
    const leftMs = Math.max(0, waitUntil - Date.now());
    const secondsToWait = Math.ceil(leftMs / 1000);
    clearTimeout(countdown);
    if (leftMs > 0 && listeners.size > 0) {
      countdown = setTimeout(() => refresh(), leftMs % 1000 || 1000);
    }
    if (secondsToWait !== state.secondsToWait || refusals !== state.refusals) {
      state = { secondsToWait, refusals };
      for (const listener of listeners) {
        listener(state);
      }
    }
  }

  function observe({ status, headers }: Response, sentSinceLastRefusal: boolean): void {
    let { refusals } = state;
    const statedMs = retryAfterMs(headers);
    if (status === 429) {
      if (sentSinceLastRefusal) {
        refusalNumber++;
        refusals++;
      }
      waitUntil = Math.max(waitUntil, Date.now() + (statedMs ?? backoffMs(refusals)));
    } else if (status === 503) {
      waitUntil = Math.max(waitUntil, Date.now() + (statedMs ?? 0));
    } else if (sentSinceLastRefusal) {
      refusals = 0;
    }
    refresh(refusals);
  }

  return {
    fetch: async (input, init) => {
      const numberWhenSent = refusalNumber;
      const response = await send(input, init);
      observe(response, numberWhenSent === refusalNumber);
      return response;
    },
    state: () => {
      if (listeners.size === 0) {
        refresh(); // The countdown runs only while there are listeners.
      }
      return state;
    },
    subscribe: (listener) => {
      listeners.add(listener);
      refresh();
      return () => {
        listeners.delete(listener);
        refresh();
      };
    },
  };
}

/** Reads seconds or a date. A date is measured by the server's clock, if it shows one. */
function retryAfterMs(headers: Headers): number | undefined {
  const value = headers.get("Retry-After") ?? "";
  const now = Date.parse(headers.get("Date") ?? "") || Date.now();
  const wait = /^[\d.]+$/.test(value) ? Number(value) * 1000 : Date.parse(value) - now;
  return wait > 0 && Number.isFinite(wait) ? wait : undefined;
}

function backoffMs(refusals: number): number {
  return Math.min(60_000, 1000 * 2 ** Math.max(0, refusals - 1) * (1 + Math.random() / 2));
}
