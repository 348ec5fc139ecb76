// Draws each token as a chip, whose colours say what became of each of its bytes.
//
// A byte is "held" until the client gets it. What the client gets is looked up among the held bytes:
// those are "sent", or "released" if that is late, and any before them were dropped ("silent").

import { $, element, following } from "./dom.js";

// Bytes are kept as strings of one character a byte, so that they can be searched.
const asBytes = (numbers) => Array.from(numbers, (byte) => String.fromCharCode(byte)).join("");
const encoded = (text) => asBytes(new TextEncoder().encode(text));
const literal = (text) => encoded(text).replace(/[^\w]/g, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);
// The client gets U+FFFD in place of bytes that are no character.
const patternFor = (text) => new RegExp(text.split("\ufffd").map(literal).join("[\\x80-\\xff][\\x80-\\xbf]{0,2}"), "g");
const JSON_LEAF = /"((?:[^"\\]|\\.)*)"|[^\s"[\]{}:,]+/g;

function visible(bytes) {
  const numbers = Uint8Array.from(bytes, (byte) => byte.charCodeAt(0));
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(numbers);
    return text.replace(/[ \n\t]/g, (c) => ({ " ": "␣", "\n": "↵", "\t": "⇥" })[c]);
  } catch {
    return `‹${Array.from(numbers, (byte) => byte.toString(16).toUpperCase()).join(" ")}›`;
  }
}

class Chip {
  releasedAt = null;

  constructor(index, { id, piece, is_silent }) {
    Object.assign(this, { index, id, isSilent: is_silent, element: element("li", "") });
    this.bytes = Array.from(asBytes(piece), (value) => ({ value, chip: this, fate: is_silent ? "silent" : "held" }));
    this.draw();
  }

  draw() {
    const runs = [];
    for (const { value, fate } of this.bytes) {
      if (runs.at(-1)?.fate !== fate) runs.push({ fate, bytes: "" });
      runs.at(-1).bytes += value;
    }
    const spans = runs.map(({ fate, bytes }) => element(fate === "cut" ? "s" : "span", runs.length > 1 ? fate : "", visible(bytes)));
    const late = this.releasedAt ? `→${this.releasedAt}` : "";
    this.element.className = runs.at(-1)?.fate ?? "silent";
    this.element.title = `Token ${this.index}, id ${this.id}${late && `, held until token ${this.releasedAt}`}`;
    this.element.replaceChildren(element("code", "", ...(spans.length ? spans : ["∅"])), element("small", "", this.index, late));
  }
}

export class Drawing {
  count = 0;
  markup = []; // The model's tags. Text that is found inside one is not what the client got.
  pending = []; // The bytes after the last that the client got, with those of special tokens.

  add({ token, markup, parts }) {
    this.markup = markup ?? this.markup;
    if (token) {
      const chip = new Chip(++this.count, token);
      following($("tokens"), () => $("tokens").append(chip.element));
      this.pending.push(...chip.bytes);
    }
    for (const { reasoning, content, call, arguments: json } of parts) {
      if (reasoning || content) this.send(reasoning || content);
      if (call || json) this.sendCall(call?.name, json);
    }
  }

  // Sends a call's name and arguments, in the order in which the model wrote them.
  sendCall(name, json) {
    const start = (run) => (run ? this.pending.indexOf(run[0]) : Infinity);
    const isNameLast = name && json && start(this.find(json)) < start(this.find(name, true));
    if (!isNameLast) this.send(name, true);
    // A model may write its arguments in another notation, in which only their words are the same.
    if (json && !this.send(json)) {
      for (const [leaf, inQuotes] of json.matchAll(JSON_LEAF)) {
        this.send(inQuotes ?? leaf, true) || (inQuotes && this.send(JSON.parse(leaf), true));
      }
    }
    if (isNameLast) this.send(name, true);
  }

  end(stop) {
    const [first] = (typeof stop === "string" && this.find(stop)) || [];
    const start = first ? this.pending.indexOf(first) : this.pending.length;
    this.settle(start, () => "silent");
    this.settle(this.pending.length, () => "cut");
  }

  send(text, isWord = false) {
    const found = text && this.find(text, isWord);
    if (!found) return false;
    this.settle(this.pending.indexOf(found[0]), () => "silent");
    this.settle(this.pending.indexOf(found.at(-1)) + 1, (chip) => {
      if (chip.index === this.count) return "sent";
      chip.releasedAt = this.count;
      return "released";
    }, new Set(found));
    return true;
  }

  // The first run of pending bytes that spells a text, and if possible one that is in no tag.
  // A word, such as an argument's name, is if possible not found inside a longer one.
  find(text, isWord = false) {
    const spelled = (bytes) => bytes.map(({ value }) => value).join("");
    const runs = function* (bytes, wanted) {
      const [pattern, all] = [patternFor(wanted), spelled(bytes)];
      for (let found; (found = pattern.exec(all)); pattern.lastIndex = found.index + 1) {
        yield bytes.slice(found.index, found.index + found[0].length);
      }
    };
    const inTags = new Set(this.markup.flatMap((tag) => [...runs(this.pending, tag)].flat()));
    const ordinary = [...runs(this.pending.filter(({ chip }) => !chip.isSilent), text)];
    const untagged = ordinary.filter((run) => !run.some((byte) => inTags.has(byte)));
    const isLetterAt = (index) => this.pending[index]?.chip.isSilent === false && /\w/.test(this.pending[index].value);
    const standsAlone = (run) => !isLetterAt(this.pending.indexOf(run[0]) - 1) && !isLetterAt(this.pending.indexOf(run.at(-1)) + 1);
    // A special token is sent too, if it is part of a tool call that comes back as text.
    return (isWord ? untagged.find(standsAlone) : null) ?? untagged[0] ?? ordinary[0] ?? runs(this.pending, text).next().value;
  }

  // Decides the fate of the first pending bytes. A special token's stays, unless it is in `sent`.
  settle(length, fateOf, sent = new Set()) {
    const bytes = this.pending.splice(0, length);
    for (const byte of bytes) {
      if (!byte.chip.isSilent || sent.has(byte)) byte.fate = fateOf(byte.chip);
    }
    for (const chip of new Set(bytes.map(({ chip }) => chip))) chip.draw();
  }
}
