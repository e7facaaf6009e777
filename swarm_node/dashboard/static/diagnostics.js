// The learning rate and the stages' diagnostics: a curve of the chosen one, and a table of them all now.

import { Chart } from "./chart.js";
import { NONE, element, fill, range } from "./text.js";

const plain = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, useGrouping: false });
const number = (value) => (value && (value < 0.001 || value >= 1e5) ? value.toExponential(2).replace(/\.?0+e/, "e") : plain.format(value));
const percent = (value) => `${number(100 * value)}%`;

const OF_STAGES = {
  gradient_norm: ["Gradient norm", number],
  delta_norm: ["Delta norm", number],
  staleness: ["Staleness", number],
  activation_error: ["Activation error", percent],
  gradient_error: ["Gradient error", percent],
  delta_error: ["Delta error", percent],
};
const ALL = { learning_rate: ["Learning rate", number], ...OF_STAGES };

const choice = document.getElementById("diagnostic");
let chart;
let curves;

function draw() {
  const format = (value) => ALL[choice.value][1](value);
  chart ??= new Chart(document.getElementById("diagnostics"), [{ label: "value", tone: "training" }], format, true, format);
  chart.show(curves[choice.value] ?? { points: [] });
}

function stageRow({ blocks, diagnostics }) {
  const row = element("tr", "", element("td", "", element("b", "", range(blocks))));
  for (const [name, [label, format]] of Object.entries(OF_STAGES)) {
    row.appendChild(element("td", "", diagnostics[name] == null ? NONE : format(diagnostics[name]))).dataset.label = label;
  }
  return row;
}

export function showDiagnostics(status, history) {
  curves = history.diagnostics;
  draw();
  fill("rate", `learning rate ${number(status.learning_rate)}`);
  fill("stages", ...status.stages.map(stageRow));
}

for (const [name, [label]] of Object.entries(ALL)) choice.add(new Option(name in OF_STAGES ? `${label}, highest` : label, name));
choice.value = "gradient_norm";
choice.addEventListener("change", draw);
fill("stage-columns", ...["Blocks", ...Object.values(OF_STAGES).map(([label]) => label)].map((label) => element("th", "", label)));
