// The sources of a mixture: each one's share of the rows, and its validation loss.

import { Chart } from "./chart.js";
import { element, foreign, loss } from "./text.js";

const cards = new Map();

function newCard(name) {
  const figures = element("p", "quiet");
  const box = element("div", "chart");
  box.setAttribute("role", "img");
  const card = element("div", "", element("div", "ends", foreign(name), figures), box);
  document.getElementById("sources").append(card);
  return { figures, chart: new Chart(box, [{ label: "validation", tone: "validation", dots: true }], loss) };
}

// A run only ever gains sources.
export function showSources(sources, curves) {
  document.getElementById("sources").closest("section").hidden = !sources.length;
  for (const { name, share, validation_loss } of sources) {
    if (!cards.has(name)) cards.set(name, newCard(name));
    const { figures, chart } = cards.get(name);
    const curve = Object.hasOwn(curves, name) ? curves[name] : { points: [] };
    figures.textContent = `${(100 * share).toFixed(1)}% of the rows · ${loss(validation_loss ?? curve.points.at(-1)?.[1])}`;
    chart.show(curve);
  }
}
