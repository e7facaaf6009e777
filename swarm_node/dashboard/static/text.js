// Figures as text, and text as elements. Nothing on the page is ever parsed as markup.

export const NONE = "–";

const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const compact = (number) => compactFormat.format(number);
export const whole = (number) => Math.round(number).toLocaleString("en");
export const loss = (value) => (value == null ? NONE : value.toFixed(3));
export const range = ([lo, hi]) => `${lo}:${hi}`;
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

// A run that the organiser stopped is over too, but short of its goal.
export const stateOf = ({ state, tokens, total_tokens }) => (state === "finished" && tokens < total_tokens ? "stopped" : state);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(Math.floor);
  if (days) return `${compact(days)} d ${hours} h`;
  if (hours) return `${hours} h ${minutes} min`;
  return `${minutes ? `${minutes} min ` : ""}${Math.floor(seconds % 60)} s`;
}

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  const isRecent = Date.now() - date < 86400e3;
  return date.toLocaleString([], isRecent ? { timeStyle: "short" } : { month: "short", day: "numeric" });
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function foreign(text, className = "") {
  return Object.assign(element("bdi", className, text), { title: text });
}

// Leaves what has not changed alone, so that a selection survives an update.
export function fill(id, ...children) {
  const parent = document.getElementById(id);
  const nodes = children.map((child) => (typeof child === "string" ? new Text(child) : child));
  const old = parent.childNodes;
  if (old.length !== nodes.length || nodes.some((node, index) => !node.isEqualNode(old[index]))) {
    parent.replaceChildren(...nodes);
  }
  return parent;
}
