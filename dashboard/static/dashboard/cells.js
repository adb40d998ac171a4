// The start-up bars and the rank heat map.

import { baseLayout, clipped, faded, text } from "./plots.js";

export function bars(chart, marks, view, look) {
  const { labels, values } = chart.cells;
  const layout = baseLayout(look);
  const places = labels.map((_, place) => place);
  // Each stage begins where the one before it ended.
  const base = places.map((place) => values.slice(0, place).reduce((a, b) => a + b, 0));
  Object.assign(layout.xaxis, { fixedrange: true, ticksuffix: " s", range: [0, (base.at(-1) + values.at(-1)) * 1.18 || 1] });
  Object.assign(layout.yaxis, { range: [Math.max(labels.length, 3) - 0.5, -0.5], showgrid: false, tickvals: places, ticktext: labels.map((label) => clipped(label, 24)) });
  const trace = {
    type: "bar", orientation: "h", x: values, y: places, base, width: 0.55, marker: { color: look.palette[0], cornerradius: 3 },
    text: values.map((value) => `${+value.toPrecision(3)} s`), textposition: "outside", cliponaxis: false,
    customdata: labels.map(text), hovertemplate: "%{customdata}: %{text}<extra></extra>",
  };
  return { data: [trace], layout };
}

export function ranks(chart, marks, view, look, words) {
  const { ranks, hosts, values, median, slowest } = chart.cells;
  // A power of two, so that a host's ranks lie side by side.
  const width = Math.min(ranks.length, Math.max(4, 2 ** Math.ceil(Math.log2(ranks.length * 2) / 2)));
  const rows = (cell) => Array.from({ length: Math.ceil(ranks.length / width) }, (_, row) =>
    Array.from({ length: width }, (_, column) => (row * width + column < ranks.length ? cell(row * width + column) : null)));
  const z = rows((place) => (median ? values[place] / median : 1));
  const gap = ranks.length > 2048 ? 0 : ranks.length > 256 ? 1 : 2;
  const trace = {
    type: "heatmap", z, xgap: gap, ygap: gap, zmin: 0.9, zmax: 1.5, hoverongaps: false, text: rows((place) => `${ranks[place]}`),
    customdata: rows((place) => `${text(words.rank)} ${ranks[place]} · ${text(hosts[place])}<br>${+values[place].toPrecision(3)} s`),
    hovertemplate: `%{customdata} · %{z:.2f}${text(words.median)}<extra></extra>`,
    colorscale: [[0, faded(look.palette[0], 0.12)], [0.3, faded(look.palette[0], 0.42)], [0.55, "#f0a63c"], [1, "#d6293a"]],
    colorbar: { thickness: 8, outlinewidth: 0, ticksuffix: "×", tickvals: [1, 1.25, 1.5], tickfont: { color: look.muted }, xpad: 4, ypad: 0 },
  };
  const few = ranks.length <= 64;
  if (few) Object.assign(trace, { texttemplate: "%{text}", textfont: { color: look.text, size: 11 } });
  const layout = { ...baseLayout(look), margin: { l: few ? 16 : 44, r: 10, t: 8, b: 14 } };
  const labelled = z.map((_, row) => row).filter((row) => row % Math.ceil(z.length / 8) === 0);
  Object.assign(layout.xaxis, { visible: false, fixedrange: true });
  Object.assign(layout.yaxis, { visible: !few, autorange: "reversed", showgrid: false, ticks: "", tickvals: labelled, ticktext: labelled.map((row) => `${ranks[row * width]}`) });
  if (slowest !== null) {
    const place = ranks.indexOf(slowest);
    const [x, y] = [place % width, Math.floor(place / width)];
    layout.annotations = [{
      x, y, text: `${text(words.rank)} ${slowest}`, ax: x > width / 2 ? -44 : 44, ay: y > z.length / 2 ? -24 : 24, standoff: 4,
      arrowhead: 0, arrowwidth: 1, arrowcolor: look.text, bgcolor: look.card, bordercolor: look.edge, borderpad: 3,
    }];
  }
  return { data: [trace], layout };
}
