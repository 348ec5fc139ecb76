// The chat's messages, and how they are shown.

import { $, element, following } from "./dom.js";

export class Conversation {
  constructor(messages = []) {
    this.messages = messages;
  }

  // The first tool call of the last reply that has no result yet.
  get openCall() {
    const last = this.messages.findLastIndex(({ role }) => role === "assistant");
    return this.messages[last]?.tool_calls?.[this.messages.length - last - 1];
  }

  // The messages, with this text as the user's next one, or as the result of the open call.
  with(content) {
    const call = this.openCall;
    return [...this.messages, call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content }];
  }

  show(messages = this.messages) {
    $("text").replaceChildren(...messages.map((message) => new Turn(message).element));
    $("text").scrollTop = $("text").scrollHeight;
  }
}

// One message on the page. The assistant's grows, part by part.
export class Turn {
  message = { role: "assistant", content: "" };

  constructor({ role, reasoning_content, content, tool_calls = [] } = this.message) {
    this.element = element("div", `turn ${role}`);
    this.add({ reasoning: reasoning_content, content });
    for (const { id, function: { name, arguments: text } } of tool_calls) this.add({ call: { id, name }, arguments: text });
  }

  add({ reasoning, content, call, arguments: text, is_broken }) {
    const message = this.message;
    if (reasoning) {
      message.reasoning_content = (message.reasoning_content ?? "") + reasoning;
      this.write("thinking", reasoning);
    }
    if (content) {
      message.content += content;
      this.write("content", content);
    }
    if (call) {
      (message.tool_calls ??= []).push({ id: call.id, type: "function", function: { name: call.name, arguments: "" } });
      this.element.append(element("div", "call", element("b", "", call.name), " "));
    }
    if (text) {
      message.tool_calls.at(-1).function.arguments += text;
      this.write("call", text);
    }
    if (is_broken) {
      message.tool_calls.pop();
      this.write("call", " (broken off)");
    }
  }

  write(kind, text) {
    following($("text"), () => {
      if (this.element.lastChild?.className !== kind) this.element.append(element("div", kind));
      this.element.lastChild.append(text);
    });
  }
}
