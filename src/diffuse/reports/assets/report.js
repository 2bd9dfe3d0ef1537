"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Charts are drawn as they come into view, so that a page of many opens quickly.
const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach(({ target }) => draw(target)),
  { rootMargin: "2000px" },
);
all(".chart").forEach((chart) => watcher.observe(chart));
addEventListener("beforeprint", () => all(".chart:has(script)").forEach(draw));

function draw(chart) {
  watcher.unobserve(chart);
  const figure = JSON.parse(chart.textContent);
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
  Plotly.newPlot(chart, figure.data, layout, { responsive: true, displaylogo: false, modeBarButtons });
  showChosen(chart);
}

function showChosen(chart) {
  const boxes = chart.closest(".curves")?.querySelectorAll(".legend input");
  if (boxes?.length && chart.data) {
    Plotly.restyle(chart, { visible: chart.data.map((trace) => boxes[trace.meta].checked) });
  }
}

for (const curves of all(".curves")) {
  curves.addEventListener("change", () => all(".chart", curves).forEach(showChosen));
}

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
  const kind = (cell) => ("number" in cell.dataset ? 0 : cell.textContent ? 1 : 2);
  if (kind(a) !== kind(b)) return kind(a) - kind(b);
  if (kind(a) === 0) return sign * (a.dataset.number - b.dataset.number);
  return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
}

for (const gallery of all(".gallery")) {
  gallery.addEventListener("input", ({ target }) => {
    const step = Number(gallery.dataset.steps.split(" ")[target.value]);
    gallery.querySelector("output").value = step;
    for (const reel of all("figure", gallery)) {
      const frames = all("img", reel);
      const shown = frames.findLast((frame) => frame.dataset.step <= step) ?? frames[0];
      frames.forEach((frame) => (frame.hidden = frame !== shown));
      reel.querySelector("figcaption span").textContent = shown.dataset.step;
    }
  });
}

for (const link of all('td a[href^="#"]')) {
  link.addEventListener("click", () => (document.querySelector(link.hash).open = true));
}
