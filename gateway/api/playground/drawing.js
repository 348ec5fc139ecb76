// Draws each token as a chip, whose colour says what became of its text.

import { $, element, following } from "./dom.js";

// Bytes are kept as strings of one character a byte, so that they can be searched.
const asBytes = (numbers) => Array.from(numbers, (byte) => String.fromCharCode(byte)).join("");
const encoded = (text) => asBytes(new TextEncoder().encode(text));

function visible(bytes) {
  const numbers = Uint8Array.from(bytes, (byte) => byte.charCodeAt(0));
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(numbers);
    return text.replace(/[ \n\t]/g, (c) => ({ " ": "␣", "\n": "↵", "\t": "⇥" })[c]);
  } catch {
    return `‹${Array.from(numbers, (byte) => byte.toString(16).toUpperCase()).join(" ")}›`;
  }
}

export class Drawing {
  count = 0;
  held = []; // The chips whose last byte has not been sent.
  unsent = ""; // Their bytes that have not been sent.

  add({ id, piece, released, is_silent }) {
    if (id >= 0 || released) {
      const [index, bytes] = [++this.count, id < 0 ? this.unseen(released) : asBytes(piece)];
      const chip = element("li", "silent", element("code", "", visible(bytes) || "∅"), element("small", "", index));
      chip.title = `Token ${index}, id ${id}`;
      following($("tokens"), () => $("tokens").append(chip));
      if (!is_silent && bytes) {
        chip.className = "held";
        this.held.push({ chip, index, bytes });
        this.unsent += bytes;
      }
    }
    if (released) this.send(encoded(released));
  }

  // Text that has no id comes from a text backend, or is what earlier chips held.
  unseen(text) {
    return this.unsent.includes(encoded(text)) ? "" : encoded(text);
  }

  send(bytes) {
    const start = this.unsent.indexOf(bytes);
    this.drop(Math.max(start, 0), "silent"); // What the gateway skipped, such as a reasoning tag.
    this.drop(start < 0 ? this.unsent.length : bytes.length, "sent");
  }

  drop(length, fate) {
    this.unsent = this.unsent.slice(length);
    let after = this.held.reduce((sum, { bytes }) => sum + bytes.length, 0);
    while (this.held.length && (after -= this.held[0].bytes.length) >= this.unsent.length) {
      const { chip, index } = this.held.shift();
      const isLate = fate === "sent" && index !== this.count;
      chip.className = isLate ? "released" : fate;
      if (isLate) chip.lastChild.append(`→${this.count}`);
      if (isLate) chip.title += `, held until token ${this.count}`;
    }
  }

  end(isAtStop) {
    if (!isAtStop) return this.drop(this.unsent.length, "silent");
    let sent = this.held.reduce((sum, { bytes }) => sum + bytes.length, 0) - this.unsent.length;
    for (const { chip, bytes } of this.held.splice(0)) {
      chip.className = "cut";
      chip.title += ", in the stop";
      const [before, rest] = [bytes.slice(0, sent), bytes.slice(sent)].map(visible);
      chip.firstChild.replaceChildren(element("span", "sent", before), element("s", "", rest));
      sent = 0;
    }
  }
}
