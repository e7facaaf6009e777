// The model's stages from left to right, and under them a bar for each peer's span.

import { compact, element, fill, foreign, range } from "./text.js";

// Stages this close to the slowest hold the swarm back as much as it does.
const TIE = 1.02;

function place(node, row, column) {
  Object.assign(node.style, { gridRow: row, gridColumn: column });
  return node;
}

function headings({ stages, state }) {
  const rates = stages.map((stage) => stage.tokens_per_second);
  const limit = TIE * Math.min(...rates);
  const hasBottleneck = state === "training" && Math.max(...rates) > limit;
  return stages.map((stage, index) => {
    let [mark, note] = ["", `up to ${compact(stage.tokens_per_second)}/s`];
    if (state === "finished") note = "done";
    else if (!stage.replicas.length) [mark, note] = ["gap", stage.skipped ? "no host, skipped" : "no host"];
    else if (!stage.replicas.some((replica) => replica.ready)) note = "loading";
    else if (hasBottleneck && stage.tokens_per_second <= limit) [mark, note] = ["bottleneck", `bottleneck, ${compact(stage.tokens_per_second)}/s`];
    const node = element("div", `stage ${mark}`, element("b", "", range(stage.blocks)), note);
    node.title = `Blocks ${range(stage.blocks)}: its hosts could compute ${compact(stage.tokens_per_second)} tokens a second`;
    return place(node, "1", `${index + 2}`);
  });
}

function bar(peer, stages, row) {
  const [lo, hi] = peer.blocks ?? [0, 0];
  const hosted = stages.filter(({ blocks }) => lo <= blocks[0] && blocks[0] < hi);
  if (!hosted.length) return place(element("div", "span unplaced", "choosing blocks"), row, "2 / -1");
  const isReady = hosted.every((stage) => stage.replicas.some((one) => one.peer === peer.peer && one.ready));
  const mark = peer.flagged_rounds ? "flagged" : isReady ? "" : "loading";
  const node = element("div", `span ${mark}`, range(peer.blocks), mark && ` · ${mark}`);
  return place(node, row, `${stages.indexOf(hosted[0]) + 2} / span ${hosted.length}`);
}

export function showMap(status, peers) {
  const rows = peers.flatMap((peer, index) => {
    const row = `${index + 2}`;
    return [place(foreign(peer.name), row, ""), place(element("div", "lane"), row, ""), bar(peer, status.stages, row)];
  });
  fill("map", ...headings(status), ...rows).style.setProperty("--stages", status.stages.length);
}
