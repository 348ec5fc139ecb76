// Calls to the gateway, with errors worded for someone who is looking at this page.

export class Failure extends Error {}

export async function call(path, { key, body, signal }) {
  const headers = { "content-type": "application/json" };
  if (/[^ -~]/.test(key)) throw new Failure("That API key has a character that a key cannot have.");
  if (key) headers.authorization = `Bearer ${key}`;
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401) {
    throw new Failure(key ? "The gateway does not know that API key." : "This gateway needs a key. Enter it under API key.");
  }
  throw new Failure((await reply.json().catch(() => ({}))).error ?? `The gateway's proxy answered HTTP ${reply.status}.`);
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read().catch(unreachable)).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Failure(event.error);
      yield event;
    }
  }
}

function unreachable() {
  throw new Failure("The gateway cannot be reached. Check that it is running, and try again.");
}
