// One page of a file, as the server decodes it. A larger copy is fetched only if it is needed.

import { fetchPreview } from "./api.js";
import { byId } from "./dom.js";

export class Picture {
  hasFailedToSharpen = false;
  #large = null;

  /** `page` is undefined if the file has only one. */
  static async fetch(file, page, model, signal) {
    const image = await fetchPreview(file, { model: model.name, page }, signal);
    return Object.assign(new Picture(), { file, page, model, image });
  }

  isOf(file, page) {
    return this.file === file && this.page === page;
  }

  get size() {
    return { width: this.image.naturalWidth, height: this.image.naturalHeight };
  }

  show() {
    const alt = `${this.file.name}, with its objects marked`;
    byId("picture").replaceWith(Object.assign(this.image, { id: "picture", alt }));
  }

  /** Swaps in the large copy if the original, `fullWidth` wide, has more to show. */
  async sharpen(fullWidth) {
    if (this.size.width >= fullWidth) return;
    const settings = { model: this.model.name, page: this.page, size: "large" };
    this.#large ??= fetchPreview(this.file, settings).then(
      (image) => {
        const isShown = this.image.isConnected;
        this.image = image;
        if (isShown) this.show();
      },
      (error) => {
        [this.#large, this.hasFailedToSharpen] = [null, true];
        throw error;
      },
    );
    await this.#large;
  }
}
