// Makes and finds elements. Labels and names are always set as text, and never as markup.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${100 * share}%`;

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** A list's row: a name, a bar that is `share` full, and a value. */
export function barRow(name, share, value) {
  const bar = element("div", "bar");
  bar.style.setProperty("--share", percent(share));
  const row = element("li");
  row.append(element("span", "", name), bar, element("span", "", value));
  return row;
}

/**
 * Changes `parent`, which has a child for each of `before`, to have one for each of `after`.
 *
 * If they start alike, one must be the start of the other, and those children stay. So the slider
 * touches only the objects that it passes, of perhaps 10,000.
 */
export function updateChildren(parent, before, after, makeChild, { isReversed = false } = {}) {
  const kept = before[0] === after[0] ? Math.min(before.length, after.length) : 0;
  for (let count = before.length; count > kept; count--) {
    (isReversed ? parent.firstChild : parent.lastChild).remove();
  }
  const added = after.slice(kept).map((item, index) => makeChild(item, kept + index));
  if (isReversed) parent.prepend(...added.reverse());
  else parent.append(...added);
}

/** Greys a button out. Unlike a disabled one, it keeps the keyboard's focus. */
export function setAvailable(button, isAvailable) {
  button.ariaDisabled = String(!isAvailable);
}
