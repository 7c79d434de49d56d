// Reads the explain form as a check.

/** @type {(text: string) => string[]} */
const list = (text) => text.split(/[\s,]+/).filter(Boolean);

/** Reads "a=1, b = 2". @type {(field: string, text: string) => [string, string][]} */
const pairs = (field, text) =>
  text
    .split(",")
    .filter((pair) => pair.trim())
    .map((pair) => {
      const [, name, value] = /^\s*([^=:]+?)\s*[=:]\s*(.*?)\s*$/.exec(pair) ?? [];
      if (!name || !value) throw new Error(`${field}: write "${pair.trim()}" as name=value, with commas between pairs`);
      return [name, value];
    });

/** @type {(field: string, text: string) => number} */
function amount(field, text) {
  if (!/^\d+$/.test(text)) throw new Error(`${field}: "${text}" is not a whole number`);
  return Number(text);
}

/** These read the fields whose value is not a plain string. @type {Record<string, (text: string) => unknown>} */
const READERS = {
  scopes: list,
  cost: (text) => amount("cost", text),
  attrs: (text) => Object.fromEntries(pairs("attrs", text)),
  units: (text) =>
    Object.fromEntries(pairs("units", text).map(([name, value]) => [name, amount(`units.${name}`, value)])),
};

/** Weir compares these exactly, so "ada " and "ada" are two users, and neither may be trimmed. */
const EXACT_FIELDS = ["user", "tenant", "token", "api_key", "node"];

/** @type {(form: HTMLFormElement) => {check: Record<string, unknown>, lease: boolean}} */
export function readCheck(form) {
  const fields = new FormData(form);
  const given = [...fields].flatMap(([name, value]) => {
    const text = EXACT_FIELDS.includes(name) ? String(value) : String(value).trim();
    return text && name !== "lease" ? [[name, READERS[name]?.(text) ?? text]] : [];
  });
  return { check: Object.fromEntries(given), lease: fields.has("lease") };
}
