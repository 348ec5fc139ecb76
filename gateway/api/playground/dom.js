// Text from the model or the server is only ever put into text nodes, so it cannot become HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Makes a change in a scrolling box, and follows its end unless the reader has scrolled up.
export function following(box, change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
