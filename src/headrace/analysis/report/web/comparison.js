// Builds the page of several runs.
"use strict";
const MOST_IN_STICKY_LEGEND = 4;  // on a narrow screen, where a longer one would hide the charts

for (const swatch of document.querySelectorAll("[data-color]")) {
  swatch.style.background = colorOf(swatch.dataset.color);
}
for (const { name, legend, charts } of data.workloads) {
  const parent = element("div", byId("workloads"));
  const key = element("section", parent, "", legend.length > MOST_IN_STICKY_LEGEND ? "key long" : "key");
  if (data.workloads.length > 1) element("h2", key, name);
  const entries = element("div", key, "", "legend");
  for (const { label, color } of legend) withSwatch("span", entries, colorOf(color), label);

  const spreads = new Set(charts.flatMap(chart => chart.lines.map(line => line.spread)));
  element("p", parent, [
    spreads.has("seeds") && "Runs that differ only in seed share a line: their mean, in a band from the lowest to the highest.",
    spreads.has("interval") && "A bar is one run's 95% interval.",
    charts.some(chart => chart.marks.some(mark => mark.symbol === "!")) && "A ! marks the step where a run's main problem began.",
  ].filter(Boolean).join(" "), "quiet explanation");
  const results = element("div", parent, "", "pair"), grid = element("div", parent, "", "grid");
  addCharts(charts, { results, training: grid, speed: grid }, true);
}
drawAll();
