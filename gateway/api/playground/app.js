// The form: turning it into a request, running that, and showing the result.

import { Conversation, Turn } from "./conversation.js";
import { $, element } from "./dom.js";
import { Drawing } from "./drawing.js";
import { call, events, Failure } from "./gateway.js";

const PERSON = {
  type: "object",
  properties: { name: { type: "string", maxLength: 20 }, age: { type: "integer" }, is_engineer: { type: "boolean" } },
  required: ["name", "age", "is_engineer"],
  additionalProperties: false,
};
const WEATHER = {
  type: "function",
  function: {
    name: "weather",
    description: "The weather in a city now.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};
const pretty = (value) => JSON.stringify(value, null, 1);
const EXAMPLES = {
  "A stop": { prompt: "1, 2, 3, 4,", stops: " 8", max_tokens: 40 },
  "False alarms": { prompt: "Monday, Tuesday,", stops: " Thursday night\n Saturday, Sun", max_tokens: 40 },
  "Split characters": { prompt: "🦜 🦔 🦜 🦔 🦜 🦔", max_tokens: 18 },
  Chat: { prompt: "Why is the sea salty? Answer in one sentence.", chat: true, max_tokens: 80, temperature: 0.3 },
  JSON: { prompt: "Put this in JSON: Ada is an engineer, aged 36.", chat: true, kind: "json_schema", grammar: pretty(PERSON), max_tokens: 80 },
  "A tool": { prompt: "What is the weather in Paris?", chat: true, tools: pretty([WEATHER]) },
};
const TEXT_FIELDS = ["prompt", "stops", "max_tokens", "temperature", "top_p", "seed", "kind", "grammar", "tools"];
// How an error names the field that has the grammar, on either route.
const GRAMMAR_FIELD = /^(The output does not fit )?(structured_outputs\.\w+|grammar(\.value)?)\b/;
const CHAT_GRAMMARS = { json_schema: "json", regex: "regex", choice: "choice", ebnf: "grammar" };

const fields = $("form").elements;
const key = () => fields.key.value.trim();
const lines = (text) => text.split("\n").filter(Boolean);
const unescaped = (text) => text.replace(/\\([nrt\\])/g, (_, c) => ({ n: "\n", r: "\r", t: "\t" })[c] ?? c);
let conversation = new Conversation();
let running = null;
let describedKey = null; // The API key with which the header was last filled in.
let lastRun = {}; // The last request's body, and the seed that was drawn for it.

// The body for /generate or, given messages, for /v1/chat/completions.
function requestBody(messages, seed = fields.seed.value.trim()) {
  const body = messages ? { messages } : { prompt: fields.prompt.value };
  if (!$("model-field").hidden) body.model = fields.model.value;
  const stops = fields.stops.value;
  if (stops) body.stop = lines(stops).length ? lines(stops).map(unescaped) : [stops];
  for (const name of ["max_tokens", "temperature", "top_p"]) {
    if (fields[name].value) body[name] = Number(fields[name].value);
  }
  const [type, text] = [fields.kind.value, fields.grammar.value];
  const value = type === "choice" ? lines(text) : text;
  if (messages) {
    body.temperature ??= body.top_p ? 1 : 0; // As the field shows, and as /generate would.
    if (type) body.structured_outputs = { [CHAT_GRAMMARS[type]]: value };
    if (fields.tools.value.trim()) body.tools = parsedTools();
  } else if (type) {
    body.grammar = { type, value };
  }
  // The seed is written as typed, because a JavaScript number would round one above 2^53.
  if (!/^\d*$/.test(seed)) throw new Failure("The seed must be a whole number.");
  return `${JSON.stringify(body).slice(0, -1)}${seed ? `,"seed":${BigInt(seed)}` : ""},"stream":true}`;
}

function parsedTools() {
  try {
    return [JSON.parse(fields.tools.value)].flat();
  } catch (error) {
    throw new Failure(`Tools is not valid JSON: ${error.message}`);
  }
}

function inWords({ finish_reason, matched_stop }, { tool_calls }) {
  if (finish_reason === "length") return "Reached the token limit";
  if (finish_reason === "stop_sequence") return `Stopped at ${JSON.stringify(matched_stop)}`;
  return tool_calls?.length ? "Called a tool" : "The model finished";
}

// Runs one generation, and returns its message.
async function stream(messages, signal) {
  const [drawing, turn, start] = [new Drawing(), new Turn(), performance.now()];
  conversation.show(messages ?? []);
  $("text").append(turn.element);
  const path = messages ? "playground/chat" : "playground/stream";
  const body = requestBody(messages);
  let first;
  for await (const event of events(await call(path, { key: key(), body, signal }))) {
    const { parts, details } = event;
    if (details) {
      drawing.end(details.matched_stop);
      lastRun = { body, seed: details.seed };
      $("ending").textContent = inWords(details, turn.message);
      $("count").textContent = details.generated_tokens;
      $("seed").textContent = details.seed ?? "none: greedy";
      return turn.message;
    }
    const now = performance.now();
    first ??= now;
    drawing.add(event);
    for (const part of parts) turn.add(part);
    $("first").textContent = `${Math.round(first - start)} ms`;
    $("count").textContent = drawing.count;
    if (now - first > 50) $("rate").textContent = (((drawing.count - 1) * 1000) / (now - first)).toFixed(1);
  }
  throw new Failure("The connection closed before the stream ended.");
}

// An error's message, with the form's name for a field in place of the API's.
function inFormsTerms(message) {
  return message
    .replace(GRAMMAR_FIELD, (_, lead) => (lead ? `${lead}the grammar` : "The grammar"))
    .replace(/^stop\[(\d+)\]:/, (_, index) => `Stop ${Number(index) + 1}`);
}

function showError(error) {
  $("error").hidden = !error;
  $("error").textContent = inFormsTerms(error?.message ?? "");
  if (error) $("error").scrollIntoView({ block: "nearest" });
}

function showConversation(messages) {
  conversation.messages = messages;
  const isChatting = fields.chat.checked && messages.length;
  const tool = conversation.openCall?.function.name;
  $("prompt-name").textContent = !isChatting ? "Prompt" : tool ? `The result of ${tool}` : "Your next message";
  $("go-on").textContent = tool ? `Enter the result of ${tool}` : "Write your next message";
  $("new-chat").hidden = $("go-on").hidden = !isChatting;
}

// Shows the conversation if Chat is ticked. It is kept either way.
function showMode() {
  running?.abort();
  showConversation(conversation.messages);
  conversation.show(fields.chat.checked ? conversation.messages : []);
  clearResult();
  showError(null);
}

function clearResult() {
  $("tokens").replaceChildren();
  for (const id of ["ending", "first", "rate", "count", "seed"]) $(id).textContent = "–";
}

async function generate() {
  if (key() !== describedKey) describe();
  running?.abort();
  const messages = fields.chat.checked ? conversation.with(fields.prompt.value) : null;
  if (messages && new Conversation(messages).openCall) {
    // The model made several calls, and gets all their results together.
    showConversation(messages);
    conversation.show();
    fields.prompt.value = "";
    return;
  }
  const run = (running = new AbortController());
  $("cancel").disabled = false;
  $("go-on").hidden = true;
  clearResult();
  $("ending").textContent = "Running…";
  showError(null);
  // On a narrow screen the result is below the form.
  if ($("result").offsetTop > $("form").offsetTop) $("result").scrollIntoView();
  try {
    const reply = await stream(messages, run.signal);
    if (messages) {
      conversation.messages = [...messages, reply];
      if (fields.prompt.value === messages.at(-1).content) fields.prompt.value = "";
    }
  } catch (error) {
    if (run !== running) return;
    $("ending").textContent = run.signal.aborted ? "You cancelled it" : "It failed";
    if (!run.signal.aborted) showError(error);
  }
  running = null;
  showConversation(conversation.messages);
  if (document.activeElement === $("cancel")) $("run").focus({ preventScroll: true });
  $("cancel").disabled = true;
}

async function copyAsCurl() {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  // Just after a reply, the command repeats the turn that gave it.
  const isAfterReply = conversation.messages.length && !fields.prompt.value;
  const turns = isAfterReply ? conversation.messages.slice(0, -1) : conversation.with(fields.prompt.value);
  const messages = fields.chat.checked ? turns : null;
  // The command names a variable, so that the API key never reaches the clipboard.
  const header = key() ? ' -H "Authorization: Bearer $API_KEY"' : "";
  const url = new URL(messages ? "v1/chat/completions" : "generate", location.href).href;
  // The same request gets the seed that was drawn for it, so that the command gives the same reply.
  const body = requestBody(messages, (requestBody(messages) === lastRun.body && lastRun.seed) || undefined);
  $("curl").textContent = `curl -N ${quoted(url)}${header} -d ${quoted(body)}`;
  $("curl").hidden = false;
  showError(null);
  // Browsers offer no clipboard API over plain HTTP, so the command is also left selected.
  getSelection().selectAllChildren($("curl"));
  await navigator.clipboard?.writeText($("curl").textContent).then(() => ($("copy").textContent = "Copied"), () => {});
}

function formChanged() {
  $("curl").hidden = true;
  $("copy").textContent = "Copy as curl";
  fields.temperature.placeholder = fields.top_p.value ? "1" : "greedy";
  const stops = fields.stops.value;
  $("blank-stop").hidden = !(lines(stops).length && /^\n|\n\n/.test(stops));
}

function startOver(messages = []) {
  conversation = new Conversation(messages);
  showMode();
}

function fill(values) {
  for (const name of TEXT_FIELDS) fields[name].value = values[name] ?? "";
  fields.chat.checked = Boolean(values.chat);
  startOver(values.messages);
  formChanged();
}

// Keeps the form and the conversation for as long as this tab is open, but not the API key.
function remember() {
  const values = Object.fromEntries(TEXT_FIELDS.map((name) => [name, fields[name].value]));
  sessionStorage.playground = JSON.stringify({ ...values, chat: fields.chat.checked, messages: conversation.messages });
}

async function describe() {
  const [asked, chosen] = [(describedKey = key()), fields.model.value];
  try {
    const { version, models } = await (await call("info", { key: asked })).json();
    fields.model.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
    $("model-field").hidden = models.length < 2;
    $("about").textContent = [version, ...models.map(({ name }) => name)].join(" · ");
    $("examples").lastChild.hidden = !models.some(({ tool_parser }) => tool_parser);
  } catch (error) {
    if (asked !== key()) return; // A later call has another key.
    describedKey = null;
    $("about").textContent = error.message;
  }
}

for (const [name, example] of Object.entries(EXAMPLES)) {
  const button = Object.assign(element("button", "", name), { type: "button", hidden: Boolean(example.tools) });
  button.onclick = () => {
    fill(example);
    $("form").requestSubmit();
  };
  $("examples").append(button);
}
$("form").onsubmit = (event) => {
  event.preventDefault();
  generate();
};
$("cancel").onclick = () => running?.abort();
$("copy").onclick = () => copyAsCurl().catch(showError);
$("new-chat").onclick = () => startOver();
$("go-on").onclick = () => fields.prompt.focus();
fields.chat.onchange = showMode;
window.onpagehide = remember;
$("form").oninput = window.onpageshow = formChanged;
fields.key.onchange = describe;
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
fill(sessionStorage.playground ? JSON.parse(sessionStorage.playground) : EXAMPLES["A stop"]);
describe();
