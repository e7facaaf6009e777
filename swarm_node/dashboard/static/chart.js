// A line chart by tokens that follows its box's size and the colour scheme.

import { compact, count, element, whole } from "./text.js";

const FONT = "12px Inter, system-ui, sans-serif";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function fade(plot, name) {
  const { top, height } = plot.bbox;
  const gradient = plot.ctx.createLinearGradient(0, top, 0, top + height);
  gradient.addColorStop(0, `${colour(name)}38`);
  gradient.addColorStop(1, `${colour(name)}00`);
  return gradient;
}

function axis(options) {
  const grid = { stroke: () => colour("line"), width: 1 };
  return { font: FONT, stroke: () => colour("quiet"), ticks: { show: false }, grid, ...options };
}

function series({ tone, dots }) {
  return {
    stroke: () => colour(tone),
    fill: dots ? undefined : (plot) => fade(plot, tone),
    width: 2,
    spanGaps: true,
    points: { show: (plot, index) => plot.data[index].filter((y) => y != null).length < (dots ? 40 : 2), size: 6, fill: () => colour(tone) },
  };
}

export class Chart {
  constructor(box, lines, format, fromZero = false, tick = compact) {
    const tip = Object.assign(element("div", "tip"), { hidden: true });
    const showTip = ({ cursor: { idx }, data }) => {
      tip.hidden = idx == null;
      if (tip.hidden) return;
      const values = lines.map(({ label }, line) => {
        const value = data[line + 1].findLast((y, index) => index <= idx && y != null);
        return value == null ? "" : ` · ${label} ${format(value)}`;
      });
      tip.textContent = `${whole(data[0][idx])} tokens${values.join("")}`;
    };
    const measure = () => ({ width: box.clientWidth, height: box.clientHeight });
    const options = {
      ...measure(),
      padding: [8, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, range: (_, lo, hi) => [0, hi || 1] },
        y: fromZero ? { range: (_, lo, hi) => [0, 1.15 * hi || 1] } : {},
      },
      axes: [
        axis({ size: 26, space: 64, grid: { show: false }, values: (_, ticks) => ticks.map(compact) }),
        axis({ size: tick === compact ? 42 : 56, space: 36, values: (_, ticks) => ticks.map(tick) }),
      ],
      series: [{}, ...lines.map(series)],
      hooks: { setCursor: [showTip] },
    };
    this.box = box;
    this.lines = lines;
    this.plot = new uPlot(options, [[], ...lines.map(() => [])], box);
    box.append(tip);
    new ResizeObserver(() => this.plot.setSize(measure())).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw());
  }

  show(...curves) {
    this.plot.setData(uPlot.join(curves.map(({ points }) => [points.map(([x]) => x), points.map(([, y]) => y)])));
    this.box.classList.toggle("empty", !this.plot.data[0].length);
    const parts = this.lines.map(({ label }, line) => `${label}: ${count(curves[line].points.length, "point")}`);
    this.box.setAttribute("aria-label", parts.join(", "));
  }
}
