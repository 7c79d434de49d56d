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
 * <details> outlast a refresh. An element with a data-key is reused only for one with the same key.
 * @param {Element} parent
 * @param {Content} content
 */
export function update(parent, content) {
  reconcile(parent, nodes(content));
}

/** A node can be reused for another that has the same identity. @type {(node: Node) => string} */
const identity = (node) => `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;

/** The node in which the reader has selected text, if there is one. */
export function selectedNode() {
  const selection = getSelection();
  return selection && !selection.isCollapsed ? selection.anchorNode : null;
}

/** @type {(parent: Element, wanted: Node[]) => void} */
function reconcile(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const child of parent.childNodes) {
    const alike = unused.get(identity(child));
    if (alike) alike.push(child);
    else unused.set(identity(child), [child]);
  }
  const children = wanted.map((node) => {
    const old = unused.get(identity(node))?.shift();
    if (old) copyInto(old, node);
    return old ?? node;
  });
  for (const surplus of [...unused.values()].flat()) surplus.remove();
  putInOrder(parent, children);
}

/** @type {(old: Node, node: Node) => void} */
function copyInto(old, node) {
  if (!(old instanceof Element && node instanceof Element)) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  reconcile(old, [...node.childNodes]);
}

/**
 * A node that is moved loses its selection and its focus, so the others are moved around that one.
 * @type {(parent: Element, children: Node[]) => void}
 */
function putInOrder(parent, children) {
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(selectedNode() ?? document.activeElement)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}
