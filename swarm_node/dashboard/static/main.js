// Polls the seed and fills in the page.

import { Chart } from "./chart.js";
import { showMap } from "./map.js";
import { NONE, compact, count, duration, element, fill, foreign, loss, moment, size, whole } from "./text.js";

const POLL_MS = 1500;
const TIMEOUT_MS = 10000;
const MAX_CONTRIBUTORS = 100;
const STATES = { waiting: "Waiting", training: "Training", finished: "Finished", starting: "Starting", offline: "Offline" };

const byId = (id) => document.getElementById(id);
let charts;
let lastState;

function showState(state, notices) {
  fill("state", STATES[state]).className = state;
  fill("notices", ...notices.map(([tone, text]) => element("p", `notice ${tone}`, text)));
}

function showFigures(status) {
  const share = Math.min(1, status.tokens / status.total_tokens);
  const figures = {
    Progress: `${(Math.floor(1000 * share) / 10).toFixed(1)}%`,
    "Training loss": loss(status.loss),
    "Validation loss": loss(status.validation_loss),
    "Tokens/s": status.state === "training" ? compact(status.tokens_per_second) : NONE,
    Round: whole(status.round),
    Peers: whole(status.peers.length),
  };
  const tile = ([label, value]) => element("div", "", element("dt", "", label), element("dd", "", value));
  fill("figures", ...Object.entries(figures).map(tile));
  byId("progress").value = share;
  fill("tokens", `${whole(status.tokens)} of ${whole(status.total_tokens)} tokens`);
  fill("left", status.seconds_left == null ? "" : `${duration(status.seconds_left)} left`);
}

function peerRow(peer) {
  const note = peer.flagged_rounds ? `flagged in ${count(peer.flagged_rounds, "recent round")}` : peer.idle;
  const cells = {
    Device: foreign(peer.device || NONE),
    Link: peer.link,
    Round: peer.round == null ? NONE : whole(peer.round),
    "Tokens/s": whole(peer.tokens_per_second),
    Sent: size(peer.bytes_sent),
    Received: size(peer.bytes_received),
  };
  const row = element("tr", "", element("td", "", foreign(peer.name), note ? foreign(note, "quiet") : ""));
  for (const [label, content] of Object.entries(cells)) {
    row.appendChild(element("td", "", content)).dataset.label = label;
  }
  return row;
}

function showContributors(contributors) {
  const best = contributors.toSorted((a, b) => b.tokens - a.tokens).slice(0, MAX_CONTRIBUTORS);
  const rows = best.map(({ name, tokens }) => {
    const bar = element("div", "bar");
    bar.style.width = `${(100 * tokens) / (best[0].tokens || 1)}%`;
    return element("li", "", element("div", "ends", foreign(name), element("span", "quiet", whole(tokens))), bar);
  });
  const others = contributors.length - best.length;
  if (others || !rows.length) {
    rows.push(element("li", "quiet", others ? `and ${whole(others)} more` : "Tokens count once their round is committed."));
  }
  fill("contributors", ...rows);
}

function eventRow({ kind, name, text, time }) {
  const words = element("p", "", ...(name ? [foreign(name), " "] : []), text);
  return element("li", kind, words, element("time", "", moment(time)));
}

function show(status, history) {
  document.querySelector("main").hidden = false;
  document.title = `${status.name} · swarm-node`;
  lastState = status.state;
  const waiting = status.reason ? [["", `Waiting: ${status.reason}.`]] : [];
  showState(status.state, [...waiting, ...status.warnings.map((text) => ["bad", text])]);
  fill("name", status.name);
  const blocks = count(status.stages.at(-1).blocks[1], "block");
  fill("summary", `${blocks} in ${count(status.stages.length, "stage")}`);
  showFigures(status);

  const losses = [{ label: "training", tone: "training" }, { label: "validation", tone: "validation", dots: true }];
  charts ??= {
    loss: new Chart(byId("loss"), losses, loss),
    speed: new Chart(byId("speed"), [{ label: "speed", tone: "speed" }], whole, true),
  };
  charts.loss.show(history.loss, history.validation_loss);
  charts.speed.show(history.tokens_per_second);

  const start = (peer) => peer.blocks?.[0] ?? Number.MAX_SAFE_INTEGER;
  const peers = status.peers.toSorted((a, b) => start(a) - start(b) || a.name.localeCompare(b.name));
  showMap(status, peers);
  fill("peers", ...peers.map(peerRow));
  showContributors(status.contributors);
  fill("events", ...history.events.toReversed().map(eventRow));
  fill("join", `swarm-node --join ${status.join}${status.access === "invite" ? " --invite TOKEN" : ""}`);
  byId("invitation").hidden = status.state === "finished";
}

async function ask(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 503) return null;
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

async function poll() {
  const answers = await Promise.all([ask("api/status"), ask("api/history")]).catch(() => null);
  if (answers?.every(Boolean)) show(...answers);
  else if (answers) showState("starting", [["", "The seed is starting. A new run first prepares its data."]]);
  else if (lastState !== "finished") showState("offline", [["bad", "The seed does not answer, so these figures are old. Trying again."]]);
}

async function copyCommand() {
  getSelection().selectAllChildren(byId("join"));
  // Browsers offer navigator.clipboard only over HTTPS or on localhost.
  const written = await navigator.clipboard?.writeText(byId("join").textContent).then(() => true, () => false);
  fill("copy", written || document.execCommand("copy") ? "Copied" : "Selected");
  setTimeout(() => fill("copy", "Copy"), 2000);
}

byId("copy").addEventListener("click", copyCommand);
for (;;) {
  if (!document.hidden) await poll().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
