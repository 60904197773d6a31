// Writes the call as code to copy. A token is read from the environment, so it is never shown.

import { byId } from "./dom.js";

const CONFIRMATION_MS = 2000;

/** Settings that are undefined are left out. */
export function showSnippets({ settings, fileName, needsToken }) {
  const url = new URL("v1/detect", location.href);
  const pairs = Object.entries(settings).filter(([, value]) => value !== undefined);
  const inShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const inPython = (value) => JSON.stringify(value);
  const params = pairs.map((pair) => pair.map(inPython).join(": "));
  const ifToken = (line) => (needsToken ? [line] : []);

  byId("token-hint").hidden = !needsToken;
  byId("curl").textContent = [
    `curl --data-binary ${inShell(`@${fileName}`)}`,
    ...ifToken(`--header "Authorization: Bearer $ROISERVE_TOKEN"`),
    inShell(`${url}?${new URLSearchParams(pairs)}`),
  ].join(" \\\n  ");

  byId("python").textContent = [
    ...ifToken("import os"),
    "import requests",
    "",
    ...ifToken(`token = os.environ["ROISERVE_TOKEN"]`),
    "response = requests.post(",
    `    ${inPython(url)},`,
    `    params={${params.join(", ")}},`,
    ...ifToken(`    headers={"Authorization": f"Bearer {token}"},`),
    `    data=open(${inPython(fileName)}, "rb"),`,
    ")",
    "print(response.json())",
  ].join("\n");
}

export function listenToCopyButtons() {
  for (const name of ["curl", "python"]) {
    const button = byId(`copy-${name}`);
    let timer;
    button.onclick = async () => {
      button.textContent = (await copy(byId(name))) ? "Copied" : "Press Ctrl+C";
      clearTimeout(timer);
      timer = setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
    };
  }
}

/** Whether the snippet was copied. If it was not, it is left selected. */
async function copy(snippet) {
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    return true;
  } catch {
    // A page that comes from another machine by plain HTTP has no `clipboard`.
    getSelection().selectAllChildren(snippet);
    return document.execCommand("copy");
  }
}
