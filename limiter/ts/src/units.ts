const tokenUnits = ["tokens", "input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"];

/** Says whether the units hold tokens, of one kind or in all. */
export function hasTokens(units: Record<string, number> = {}): boolean {
  return tokenUnits.some((unit) => Object.hasOwn(units, unit));
}

/** Reserving any tokens is enough to settle every kind of token, and their price. */
export function canSettle(unit: string, reserved: Record<string, number> = {}): boolean {
  return Object.hasOwn(reserved, unit) || ((unit === "microusd" || tokenUnits.includes(unit)) && hasTokens(reserved));
}

/** Writes an amount for people to read: microusd exactly as dollars, such as "$0.50", and any other as its number. */
export function formatAmount(amount: number, unit: string | undefined): string {
  return unit === "microusd" ? `$${(amount / 1e6).toFixed(6).replace(/\.0{6}$|0{1,4}$/, "")}` : `${amount}`;
}

/** Writes an amount together with its unit: "$0.50", "4000 tokens". */
export function formatWithUnit(amount: number, unit: string): string {
  return unit === "microusd" ? formatAmount(amount, unit) : `${amount} ${unit}`;
}
