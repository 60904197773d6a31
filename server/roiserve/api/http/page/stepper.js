// A number from 1 to a count, with buttons for the previous and the next. It hides if there is one.

import { setAvailable } from "./dom.js";
import { clamp } from "./geometry.js";

export class Stepper {
  number = 1;
  count = 0;
  #root;
  #field;
  #buttons;

  /** `root` holds two buttons, a field and a `.count`. `onStep` is called on the user's changes. */
  constructor(root, onStep) {
    this.#root = root;
    this.#field = root.querySelector("input");
    this.#buttons = root.querySelectorAll("button");
    const goTo = (wanted) => {
      const before = this.number;
      if (Number.isInteger(wanted)) this.number = clamp(wanted, 1, this.count);
      this.#show();
      if (this.number !== before) onStep();
    };
    this.#buttons[0].onclick = () => goTo(this.number - 1);
    this.#buttons[1].onclick = () => goTo(this.number + 1);
    this.#field.onchange = () => goTo(this.#field.valueAsNumber);
  }

  /** Starts again at 1. A count of 0 means that it is not known. */
  reset(count) {
    [this.number, this.count] = [1, count];
    this.#show();
  }

  #show() {
    this.#root.hidden = this.count < 2;
    this.#root.querySelector(".count").textContent = `of ${this.count}`;
    Object.assign(this.#field, { value: this.number, max: this.count });
    setAvailable(this.#buttons[0], this.number > 1);
    setAvailable(this.#buttons[1], this.number < this.count);
  }
}
