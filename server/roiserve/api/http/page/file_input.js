// Takes the files that the user chooses, drops or pastes.

import { byId } from "./dom.js";

/** `onFiles` gets an array of them. It is empty if something else was dropped, such as a link. */
export function listenForFiles(onFiles) {
  const showDragging = (isDragging) => document.body.classList.toggle("dragging", isDragging);

  byId("choose").onclick = byId("invitation").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => {
    if (target.files.length) onFiles([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  };
  document.onpaste = ({ clipboardData }) => {
    if (clipboardData.files.length) onFiles([...clipboardData.files]);
  };
  document.ondragover = (event) => {
    event.preventDefault();
    showDragging(true);
  };
  document.ondragleave = () => showDragging(false);
  document.ondrop = (event) => {
    event.preventDefault();
    showDragging(false);
    onFiles([...event.dataTransfer.files]);
  };
}
