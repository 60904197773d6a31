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

/** Greys a button out. Unlike a disabled one, it keeps the keyboard's focus. */
export function setAvailable(button, isAvailable) {
  button.ariaDisabled = String(!isAvailable);
}
