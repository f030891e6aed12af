// @ts-check

/**
 * Makes a node's children like another's. Nodes that stay are changed in place, and so keep their focus, scroll, selection and typed text.
 * @param {Node} live
 * @param {Node} wanted
 */
export function patch(live, wanted) {
  const wantedIds = new Set([...wanted.childNodes].map(idOf));
  /** @type {Map<string, ChildNode>} */
  const byId = new Map();
  for (const child of [...live.childNodes].filter(idOf)) {
    if (wantedIds.has(idOf(child))) byId.set(idOf(child), child);
    else child.remove();
  }
  let next = live.firstChild;
  for (const model of [...wanted.childNodes]) {
    const match = idOf(model) ? byId.get(idOf(model)) : next && !idOf(next) ? next : undefined;
    byId.delete(idOf(model));
    if (match?.nodeName !== model.nodeName) {
      live.insertBefore(model, next);
      continue;
    }
    // Moving a node would cost it its focus, so what has no id is dropped to make way.
    while (next && next !== match && !idOf(next)) next = drop(next);
    if (match === next) next = next.nextSibling;
    else live.insertBefore(match, next);
    update(match, model);
  }
  while (next) next = drop(next);
}

/** @param {Node} node */
function idOf(node) {
  return node instanceof Element ? node.id : "";
}

/** @param {ChildNode} node */
function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

/**
 * @param {Node} live
 * @param {Node} model
 */
function update(live, model) {
  if (live.isEqualNode(model)) return;
  if (!(live instanceof Element && model instanceof Element)) {
    live.nodeValue = model.nodeValue;
    return;
  }
  for (const name of live.getAttributeNames()) {
    if (!model.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
  patch(live, model);
}
