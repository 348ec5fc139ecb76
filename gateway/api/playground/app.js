// Text from the model or the server is only ever put into text nodes, so it cannot become HTML.

const PERSON = {
  type: "object",
  properties: { name: { type: "string", maxLength: 20 }, age: { type: "integer" }, is_engineer: { type: "boolean" } },
  required: ["name", "age", "is_engineer"],
  additionalProperties: false,
};
const EXAMPLES = {
  "A stop": { prompt: "1, 2, 3, 4,", stops: " 8", max_tokens: 40 },
  "False alarms": { prompt: "Monday, Tuesday,", stops: " Thursday night\n Saturday, Sun", max_tokens: 40 },
  "Split characters": { prompt: "🦜 🦔 🦜 🦔 🦜 🦔", max_tokens: 18 },
  Chat: { prompt: "Why is the sea salty? Answer in one sentence.", chat: true, max_tokens: 80, temperature: 0.3 },
  JSON: { prompt: "Put this in JSON: Ada is an engineer, aged 36.", chat: true, kind: "json_schema", grammar: JSON.stringify(PERSON, null, 1), max_tokens: 80 },
};

const $ = (id) => document.getElementById(id);
const fields = $("form").elements;
const encoder = new TextEncoder();
let running = null;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

async function call(path, body, signal) {
  const headers = { "content-type": "application/json" };
  if (fields.key.value) headers.authorization = `Bearer ${fields.key.value.trim()}`;
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (reply.ok) return reply;
  throw failure(await reply.json().catch(() => ({ error: `HTTP ${reply.status}` })));
}

const failure = ({ error, code }) => Object.assign(new Error(error), { reason: code });
const lines = (text) => text.split("\n").filter(Boolean);
const unescaped = (text) => text.replace(/\\([nrt\\])/g, (_, c) => ({ n: "\n", r: "\r", t: "\t" })[c] ?? c);

async function requestBody(signal) {
  const body = { prompt: fields.prompt.value, model: $("model-field").hidden ? undefined : fields.model.value };
  if (fields.chat.checked) {
    const messages = [{ role: "user", content: body.prompt }];
    body.prompt = (await (await call("tokenize", { messages, model: body.model }, signal)).json()).prompt;
  }
  if (fields.stops.value) body.stop = lines(fields.stops.value).map(unescaped);
  for (const name of ["max_tokens", "temperature", "top_p", "seed"]) {
    if (fields[name].value) body[name] = Number(fields[name].value);
  }
  const [type, text] = [fields.kind.value, fields.grammar.value];
  if (type) body.grammar = { type, value: type === "choice" ? lines(text) : text };
  return { ...body, stream: true };
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const whole = (pending + read.value).split("\n");
    pending = whole.pop();
    for (const line of whole) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

function visible(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes));
    return text.replace(/[ \n\t]/g, (c) => ({ " ": "␣", "\n": "↵", "\t": "⇥" })[c]);
  } catch {
    return `‹${bytes.map((byte) => byte.toString(16).toUpperCase()).join(" ")}›`;
  }
}

// A token counts as held back until the text received so far covers its last byte.
class Drawing {
  held = [];
  generated = 0;
  sent = 0;

  add({ index, token, piece, details }) {
    const bytes = token.id < 0 ? [...encoder.encode(token.text)] : piece;
    const isEnd = details?.finish_reason === "eos_token";
    const chip = element("li", element("code", visible(bytes) || "∅"), element("small", index));
    chip.title = `Token ${index}, id ${token.id}`;
    chip.className = "silent";
    $("tokens").append(chip);
    $("tokens").scrollTop = $("tokens").scrollHeight;
    $("text").append(token.text);
    if (!token.special && !isEnd) {
      chip.className = "held";
      this.held.push({ chip, index, bytes, end: (this.generated += bytes.length) });
    }
    this.sent += encoder.encode(token.text).length;
    while (this.held[0]?.end <= this.sent) this.release(this.held.shift(), index);
    if (details?.finish_reason === "stop_sequence") this.held.splice(0).forEach((held) => this.cut(held));
  }

  release({ chip, index }, now) {
    chip.className = index === now ? "sent" : "released";
    if (index === now) return;
    chip.lastChild.append(`→${now}`);
    chip.title += `, held until token ${now}`;
  }

  cut({ chip, bytes, end }) {
    const kept = Math.max(this.sent - (end - bytes.length), 0);
    chip.className = "cut";
    chip.firstChild.replaceChildren(visible(bytes.slice(0, kept)), element("s", visible(bytes.slice(kept))));
    chip.title += ", in the stop";
  }
}

async function stream(signal) {
  const body = await requestBody(signal);
  const [drawing, start] = [new Drawing(), performance.now()];
  let first;
  for await (const event of events(await call("playground/stream", body, signal))) {
    if (event.error) throw failure(event);
    const now = performance.now();
    first ??= now;
    drawing.add(event);
    $("first").textContent = `${Math.round(first - start)} ms`;
    $("count").textContent = event.details?.generated_tokens ?? event.index;
    if (now - first > 50) $("rate").textContent = (((event.index - 1) * 1000) / (now - first)).toFixed(1);
    if (event.details) return event.details;
  }
  throw new Error("The connection closed before the stream ended.");
}

function showError(error) {
  $("error").hidden = !error;
  $("error").textContent = error?.message ?? "";
}

async function generate() {
  running?.abort();
  const run = (running = new AbortController());
  $("cancel").disabled = false;
  for (const id of ["text", "tokens"]) $(id).replaceChildren();
  for (const id of ["first", "rate", "count"]) $(id).textContent = "–";
  $("ending").textContent = "running…";
  showError(null);
  $("ending").scrollIntoView({ block: "nearest" });
  try {
    const { finish_reason, matched_stop, seed } = await stream(run.signal);
    $("ending").textContent = finish_reason + (matched_stop === null ? "" : `\n${JSON.stringify(matched_stop)}`);
    fields.seed.placeholder = seed ?? "drawn";
  } catch (error) {
    if (run !== running) return;
    $("ending").textContent = run.signal.aborted ? "cancelled" : (error.reason ?? "error");
    if (!run.signal.aborted) showError(error);
  }
  running = null;
  if (document.activeElement === $("cancel")) $("run").focus();
  $("cancel").disabled = true;
}

async function copyAsCurl() {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  // The copied command names a variable, so that the API key never reaches the clipboard.
  const key = fields.key.value ? ' -H "Authorization: Bearer $API_KEY"' : "";
  const url = new URL("generate", location.href).href;
  $("curl").textContent = `curl -N ${quoted(url)}${key} -d ${quoted(JSON.stringify(await requestBody()))}`;
  $("curl").hidden = false;
  // Browsers offer no clipboard API over plain HTTP, so the command is also left selected.
  getSelection().selectAllChildren($("curl"));
  await navigator.clipboard?.writeText($("curl").textContent).then(() => ($("copy").textContent = "Copied"), () => {});
}

function formChanged() {
  $("curl").hidden = true;
  $("copy").textContent = "Copy as curl";
  fields.grammar.hidden = !fields.kind.value;
  fields.temperature.placeholder = fields.top_p.value ? "1" : "greedy";
}

function fill(example) {
  for (const name of ["prompt", "stops", "max_tokens", "temperature", "top_p", "seed", "kind", "grammar"]) {
    fields[name].value = example[name] ?? "";
  }
  fields.chat.checked = Boolean(example.chat);
  formChanged();
}

async function describe() {
  try {
    const { version, models } = await (await call("info")).json();
    fields.model.replaceChildren(...models.map(({ name }) => element("option", name)));
    $("model-field").hidden = models.length === 1;
    $("about").textContent = `${version} · ${models.map(({ name }) => name).join(" · ")}`;
  } catch (error) {
    $("about").textContent = error.message;
  }
}

for (const [name, example] of Object.entries(EXAMPLES)) {
  const button = element("button", name);
  button.type = "button";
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
$("form").oninput = formChanged;
fields.key.onchange = describe;
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
fill(EXAMPLES["A stop"]);
describe();
