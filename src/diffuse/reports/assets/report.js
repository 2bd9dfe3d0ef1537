"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const figureOf = (chart) => JSON.parse(chart.textContent);
const boxesOf = (element) => all(".legend input", element.closest("section"));

// Each section's curves and pictures before any is drawn. A run's own view is a part of these.
const originals = new Map(all(".view").map((view) => [view.closest("section"), view.cloneNode(true)]));

// Charts are drawn as they come into view, so that a page of many opens quickly.
const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => draw(target)),
  { rootMargin: "2000px" },
);
addEventListener("beforeprint", () => all(".chart:has(script)").forEach(draw));
activate(document);

function activate(part) {
  all(".chart", part).forEach((chart) => watcher.observe(chart));
  all(".gallery", part).forEach(addSlider);
}

function draw(chart) {
  watcher.unobserve(chart);
  const figure = figureOf(chart);
  chart.replaceChildren();
  const axis = { gridcolor: "#eceef1", zeroline: false, automargin: true, exponentformat: "e", minorloglabels: "complete" };
  const layout = {
    xaxis: { ...axis, ...figure.xaxis },
    yaxis: { ...axis, ...figure.yaxis },
    showlegend: figure.data.some((trace) => trace.showlegend),
    legend: { orientation: "h", yanchor: "bottom", y: 1 },
    margin: { l: 50, r: 10, t: 10, b: 45 },
    font: { family: "system-ui, sans-serif", color: "#1f2430" },
    hoverlabel: { namelength: -1 },
  };
  // Naming the buttons leaves out any that would send the chart to a server.
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const data = chart.matches("section > .view *") ? ticked(figure.data, boxesOf(chart)) : figure.data;
  Plotly.newPlot(chart, data, layout, { responsive: true, displaylogo: false, modeBarButtons });
}

// A curve's `meta`, like a picture's `data-place`, is its run's place in the results.
function ticked(traces, boxes) {
  return traces.map((trace) => ({ ...trace, visible: boxes[trace.meta]?.checked ?? true }));
}

for (const legend of all(".legend")) {
  legend.addEventListener("change", () => {
    const boxes = boxesOf(legend);
    const view = legend.parentNode.querySelector(":scope > .view");
    all(".js-plotly-plot", view).forEach((chart) => Plotly.react(chart, ticked(chart.data, boxes), chart.layout));
    all(".reels figure", view).forEach((reel) => (reel.hidden = !boxes[reel.dataset.place].checked));
  });
}

function addSlider(gallery) {
  const steps = [...new Set(all("img", gallery).map((frame) => Number(frame.dataset.step)))].sort((a, b) => a - b);
  const [slider, input, output] = all(".slider, input, output", gallery);
  slider.hidden = steps.length < 2;
  input.value = input.max = steps.length - 1;
  output.value = steps.at(-1);
  input.addEventListener("input", () => {
    const step = (output.value = steps[input.value]);
    for (const reel of all("figure", gallery)) {
      const frames = all("img", reel);
      const shown = frames.findLast((frame) => frame.dataset.step <= step) ?? frames[0];
      frames.forEach((frame) => (frame.hidden = frame !== shown));
      reel.querySelector("figcaption span").textContent = shown.dataset.step;
    }
  });
}

// Opens a run's details, with its own curves and pictures.
function reveal(run) {
  run.open = true;
  const own = run.querySelector(".own");
  if (!("place" in run.dataset) || own.firstChild) return;
  const view = originals.get(run.closest("section")).cloneNode(true);
  for (const chart of all(".chart", view)) {
    const figure = figureOf(chart);
    const traces = figure.data.filter((trace) => trace.meta === Number(run.dataset.place));
    figure.data = traces.map((trace) => ({ ...trace, showlegend: traces.length > 1 }));
    chart.firstChild.textContent = JSON.stringify(figure);
    if (!traces.length) chart.parentNode.remove();
  }
  for (const reel of all(".reels figure", view)) {
    reel.hidden = false;
    if (reel.dataset.place !== run.dataset.place) reel.remove();
  }
  all(".curves, .curves details, .gallery", view).forEach((part) => part.querySelector("figure") ?? part.remove());
  own.append(view);
  activate(view);
}

all(".run").forEach((run) => run.addEventListener("toggle", () => run.open && reveal(run)));
// A run is filled before the browser scrolls to it, or the page's end would stop that short.
all("a.name").forEach((link) => link.addEventListener("click", () => reveal(document.querySelector(link.hash))));
all(".run").filter((run) => `#${run.id}` === location.hash).forEach(reveal);

for (const header of all("th")) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    all("th", header.parentNode).forEach((other) => other.removeAttribute("aria-sort"));
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0];
    const cell = (row) => row.cells[header.cellIndex];
    const rows = [...body.rows].sort((a, b) => compare(cell(a), cell(b), sign));
    rows.forEach((row) => body.append(row));
  });
}

// Numbers come before text, and empty cells last, in either direction.
function compare(a, b, sign) {
  const kind = (cell) => (!isNaN(cell.dataset.number) ? 0 : cell.textContent ? 1 : 2);
  if (kind(a) !== kind(b)) return kind(a) - kind(b);
  if (kind(a) === 0) return sign * (a.dataset.number - b.dataset.number);
  return sign * compareTexts(a.title || a.textContent, b.title || b.textContent);
}

// The numbers in a text count by value: 1e-05, 0.001, 0.01. In `run-2` the dash is no minus.
function compareTexts(a, b) {
  const [first, second] = [a, b].map((text) => text.split(/((?:(?<![\p{L}\d_])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)/iu));
  for (let i = 0; i < Math.min(first.length, second.length); i++) {
    const order = i % 2 ? first[i] - second[i] : first[i].localeCompare(second[i]);
    if (order) return order;
  }
  return first.length - second.length;
}
