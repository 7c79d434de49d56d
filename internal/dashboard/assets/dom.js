// Builds elements and keeps them up to date. Strings only ever become text nodes and attribute values.

/** @typedef {Node | string | false | undefined | Content[]} Content */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

/** Characters that could hide text or reverse its neighbours. */
const DECEPTIVE = /[\p{Cc}\p{Bidi_Control}]/gu;

/** @type {(content: Content) => Node[]} */
function nodes(content) {
  if (Array.isArray(content)) return content.flatMap(nodes);
  if (!content) return [];
  if (typeof content !== "string") return [content];
  return [new Text(content.replace(DECEPTIVE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`))];
}

/** @type {(namespace: string) => (name: string, attributes: Attributes, ...content: Content[]) => Element} */
const builder =
  (namespace) =>
  (name, attributes, ...content) => {
    const [tag = "", ...classes] = name.split(".");
    const element = document.createElementNS(namespace, tag);
    if (classes.length > 0) element.setAttribute("class", classes.join(" "));
    for (const [key, value] of Object.entries(attributes)) {
      if (value !== undefined) element.setAttribute(key, String(value));
    }
    element.append(...nodes(content));
    return element;
  };

/** Makes an element from a name with any classes, such as "p.note". */
export const html = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");

/** @type {(name: string, ...content: Content[]) => Element} */
export const tag = (name, ...content) => html(name, {}, ...content);

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 */
export function find(selector, type) {
  const element = document.querySelector(selector);
  if (!(element instanceof type)) throw new Error(`the page has no ${selector}`);
  return element;
}

/**
 * Gives an element new content, touching only what differs, so that focus, a selection and an open
 * <details> outlast a refresh.
 * @param {Element} parent
 * @param {Content} content
 */
export function update(parent, content) {
  reconcile(parent, nodes(content));
}

/** A node is replaced, not changed, when this differs. @type {(node: Node) => string} */
const identity = (node) => `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;

/** @type {(parent: Element, wanted: Node[]) => void} */
function reconcile(parent, wanted) {
  const present = [...parent.childNodes];
  for (const surplus of present.slice(wanted.length)) surplus.remove();
  wanted.forEach((node, i) => {
    const old = present[i];
    if (!old) {
      parent.append(node);
    } else if (identity(old) !== identity(node)) {
      old.replaceWith(node);
    } else if (old instanceof Element && node instanceof Element) {
      for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
        const value = node.getAttribute(name);
        if (name === "open" || value === old.getAttribute(name)) continue;
        if (value === null) old.removeAttribute(name);
        else old.setAttribute(name, value);
      }
      reconcile(old, [...node.childNodes]);
    } else if (old.nodeValue !== node.nodeValue) {
      old.nodeValue = node.nodeValue;
    }
  });
}
