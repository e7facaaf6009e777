// The model's stages from left to right, and under them a bar for each peer's span.

import { compact, element, fill, foreign, range, stateOf } from "./text.js";

// Stages this close to the slowest hold the swarm back as much as it does.
const TIE = 1.02;
const ENDINGS = { finished: "done", stopped: "stopped" };

function place(node, column) {
  node.style.gridColumn = column;
  return node;
}

// For each stage, a class that colours it and a few words.
function conditions(status) {
  const rates = status.stages.map((stage) => stage.tokens_per_second);
  const limit = TIE * Math.min(...rates);
  const hasBottleneck = status.state === "training" && Math.max(...rates) > limit;
  return status.stages.map((stage) => {
    const rate = `${compact(stage.tokens_per_second)}/s`;
    if (status.state === "finished") return ["", ENDINGS[stateOf(status)]];
    if (!stage.replicas.length) return ["gap", stage.skipped ? "no host, skipped" : "no host"];
    if (!stage.replicas.some((replica) => replica.ready)) return ["loading", "loading"];
    if (hasBottleneck && stage.tokens_per_second <= limit) return ["bottleneck", `bottleneck, ${rate}`];
    return ["", `up to ${rate}`];
  });
}

function heading(stage, [mark, note], index) {
  const node = element("div", `stage ${mark}`, element("b", "", range(stage.blocks)), element("span", "", note));
  node.title = `Blocks ${range(stage.blocks)}: its hosts could compute ${compact(stage.tokens_per_second)} tokens a second`;
  return place(node, `${index + 2}`);
}

// The same in a line of text, since a narrow heading has only its colour.
function limits(stages, found) {
  const marked = stages.map((stage, index) => [stage, ...found[index]]).filter(([, mark]) => mark);
  const notes = [...new Set(marked.map(([, , note]) => note))];
  const blocks = (note) => marked.filter((one) => one[2] === note).map(([stage]) => range(stage.blocks));
  return notes.map((note) => `Blocks ${blocks(note).join(", ")}: ${note}.`).join(" ");
}

function bar(peer, stages) {
  const [lo, hi] = peer.blocks ?? [0, 0];
  const hosted = stages.filter(({ blocks }) => lo <= blocks[0] && blocks[0] < hi);
  if (!hosted.length) return place(element("div", "span unplaced", "choosing blocks"), "2 / -1");
  const isReady = hosted.every((stage) => stage.replicas.some((one) => one.peer === peer.peer && one.ready));
  const mark = peer.flagged_rounds ? "flagged" : isReady ? "" : "loading";
  const title = `${range(peer.blocks)}${mark && ` · ${mark}`}`;
  const node = Object.assign(element("div", `span ${mark}`, element("span", "", title)), { title });
  return place(node, `${stages.indexOf(hosted[0]) + 2} / span ${hosted.length}`);
}

export function showMap(status, peers) {
  const { stages } = status;
  const found = conditions(status);
  const head = element("div", "row head", ...stages.map((stage, index) => heading(stage, found[index], index)));
  const rows = peers.map((peer) => element("div", "row", foreign(peer.name), element("div", "lane"), bar(peer, stages)));
  fill("map", head, ...rows).style.setProperty("--stages", stages.length);
  fill("limits", limits(stages, found));
}
