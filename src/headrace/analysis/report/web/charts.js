// Draws the charts that charts.py describes, with uPlot.
"use strict";
const FONT = "12px system-ui, sans-serif";
const AXIS = { font: FONT, stroke: "#5b6675", grid: { stroke: "#eef0f3", width: 1 }, ticks: { show: false }, gap: 4 };
const FINDING_COLOR = "#b2182b";
const MOST_DOTS = 40;  // A held-out line with more evaluations than this has no dots.
const MOST_TOOLTIP_LINES = 14;

const drawings = [];

// Adds a card with a title, a legend and a plot. The plot is drawn later, by `drawAll`.
// `describe(plot, x, tooltip)` fills the tooltip for the cursor's position.
function addPlot(parent, { title, legend, height, options, table, describe }) {
  const card = element("section", parent);
  element("h2", card, title);
  const entries = element("div", card, "", "legend");
  for (const [label, color] of legend) withSwatch("span", entries, color, label);
  const area = element("div", card, "", "chart"), tooltip = element("div", area, "", "tooltip");
  area.style.height = `${height}px`;
  tooltip.hidden = true;

  function showTooltip(plot) {
    const { left } = plot.cursor, isLeft = left < plot.over.clientWidth / 2;
    tooltip.replaceChildren();
    if (left >= 0) describe(plot, plot.posToVal(left, "x"), tooltip);
    tooltip.hidden = !tooltip.hasChildNodes();
    Object.assign(tooltip.style, { left: isLeft ? "" : "0", right: isLeft ? "0" : "" });
  }

  drawings.push({ area, draw(width) {
    const plot = new uPlot({
      ...options, width, height, legend: { show: false }, cursor: { y: false, points: { show: false } },
      hooks: { ...options.hooks, setCursor: [showTooltip] },
    }, table, area);
    new ResizeObserver(() => {
      if (area.clientWidth !== plot.width) plot.setSize({ width: area.clientWidth, height });
    }).observe(area);
  } });
}

// Call this once the page is laid out, so that each chart knows its width.
function drawAll() {
  const widths = drawings.map(({ area }) => area.clientWidth);
  drawings.forEach(({ draw }, at) => draw(widths[at]));
  setTimeout(() => { document.body.dataset.drawn = "true"; });  // uPlot draws in a microtask
}

// Adds charts that share a range of steps. `parents` has an element for each of their sections.
function addCharts(charts, parents, isOverlay) {
  const ends = charts.flatMap(chart => [
    ...chart.lines.map(line => line.x.at(-1)), ...chart.marks.map(mark => mark.step)]);
  const lastStep = ends.reduce((a, b) => Math.max(a, b), 1);
  for (const chart of charts) addChart(parents[chart.section], chart, lastStep, isOverlay);
}

function addChart(parent, chart, lastStep, isOverlay) {
  const isLog = chart.axis === "log", format = chart.axis === "share" ? formatShare : formatNumber;
  // Logarithms are drawn on a linear axis, since uPlot's own log axis fails on extreme values.
  const scaled = values => isLog ? values.map(value => value > 0 ? Math.log10(value) : null) : values;
  const tables = [[[0, lastStep]]], series = [{}], bands = [], bars = [];
  for (const line of chart.lines) {
    const stroke = colorOf(line.color), hasDots = line.x.length <= (line.sparse ? MOST_DOTS : 1);
    const columns = [line.y, ...(line.spread ? [line.low, line.high] : [])].map(scaled);
    tables.push([line.x, ...columns]);
    series.push({
      stroke, width: line.sparse || isOverlay ? 1.8 : 1.2, spanGaps: true,
      points: { show: hasDots, size: 6, fill: stroke },
    });
    if (!line.spread) continue;
    // A spike may be one bin wide, so the top of a band of gradient norms is a line of its own.
    const edge = { stroke: `${stroke}00`, spanGaps: true, points: { show: false } };
    series.push({ ...edge }, { ...edge, ...(chart.has_spikes && { stroke: `${stroke}90` }) });
    if (line.x.length === 1 || (isOverlay && line.spread === "interval")) bars.push(line);
    else bands.push({ series: [series.length - 1, series.length - 2], fill: `${stroke}2c` });
  }
  if (!chart.lines.length) {  // uPlot needs a series, though only the marks have anything to show
    tables.push([[0], [null]]);
    series.push({});
  }
  const labelled = isOverlay ? [] : chart.lines.filter(line => line.label);
  addPlot(parent, {
    title: chart.title,
    legend: labelled.map(line => [line.label, colorOf(line.color)]),
    height: (chart.section === "results" ? 230 : 160) + (labelled.length || isOverlay ? 0 : 20),
    table: uPlot.join(tables),
    describe: (plot, step, tooltip) => describeStep(plot, step, tooltip, chart, format),
    options: {
      series, bands, padding: [10, 14, 0, 0],
      scales: { x: { time: false }, y: { range: (_, low, high) => valueRange(chart.axis, low, high) } },
      axes: [
        { ...AXIS, size: 22, space: 60, incrs: WHOLE_STEPS, values: (_, steps) => steps.map(formatStep) },
        {
          ...AXIS, size: 54, space: 28, ...(isLog && { incrs: WHOLE_STEPS }),
          values: (_, ticks) => ticks.map(tick => format(isLog ? 10 ** tick : tick)),
        },
      ],
      hooks: { draw: [plot => drawBars(plot, bars), plot => drawMarks(plot, chart.marks)] },
    },
  });
}

const WHOLE_STEPS = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map(n => n * 10 ** power)).flat();
const formatStep = step => step >= 10000 && step % 1000 === 0 ? `${formatNumber(step / 1000)}k` : formatNumber(step);

function valueRange(axis, low, high) {
  if (!Number.isFinite(low)) return [0, 1];
  if (axis === "log") return [Math.floor(low), Math.floor(high) + 1];
  if (axis !== "any") [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (!low && !high) return [0, 1];
  const margin = Math.max(0.06 * (high - low), 0.005 * Math.max(-low, high));
  const top = axis === "share" && high <= 1 ? Math.min(high + margin, 1) : high + margin;
  return [low === 0 ? 0 : low - margin, top];
}

// Draws intervals as error bars, where a band would be too short or be taken for a band of seeds.
function drawBars(plot, lines) {
  const { ctx, scales } = plot;
  ctx.save();
  ctx.lineWidth = 1.5 * devicePixelRatio;
  lines.forEach((line, order) => {
    const shift = (order - (lines.length - 1) / 2) * Math.min(3, 12 / lines.length) * devicePixelRatio;
    ctx.strokeStyle = colorOf(line.color) + (line.x.length > MOST_DOTS ? "38" : "80");
    ctx.beginPath();
    line.x.forEach((step, at) => {
      if (step < scales.x.min || step > scales.x.max) return;
      const x = plot.valToPos(step, "x", true) + shift;
      ctx.moveTo(x, plot.valToPos(line.low[at], "y", true));
      ctx.lineTo(x, plot.valToPos(line.high[at], "y", true));
    });
    ctx.stroke();
  });
  ctx.restore();
}

const markColor = mark => mark.color === null ? FINDING_COLOR : colorOf(mark.color);

// Draws a dashed line and a badge at each mark. A badge that would hide another goes below it.
function drawMarks(plot, marks) {
  const { ctx, bbox, scales } = plot, radius = 8 * devicePixelRatio, placed = [];
  ctx.save();
  Object.assign(ctx, { font: `bold ${1.4 * radius}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([radius / 2, radius / 2]);
  for (const mark of marks.filter(({ step }) => step >= scales.x.min && step <= scales.x.max)) {
    const x = plot.valToPos(mark.step, "x", true);
    const covered = placed.filter(other => other.symbol !== mark.symbol && Math.abs(other.x - x) < 2 * radius);
    const y = bbox.top + 2 * radius * new Set(covered.map(other => other.symbol)).size;
    placed.push({ x, symbol: mark.symbol });
    ctx.strokeStyle = ctx.fillStyle = markColor(mark);
    ctx.beginPath();
    ctx.moveTo(x, y);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    ctx.beginPath();
    ctx.arc(x, y, radius, 0, 2 * Math.PI);
    ctx.fill();
    ctx.fillStyle = "#fff";
    ctx.fillText(mark.symbol, x, y + devicePixelRatio);
  }
  ctx.restore();
}

// Gives each line's nearest point, with its step, since held-out lines have fewer points.
function describeStep(plot, step, tooltip, chart, format) {
  const distance = other => Math.abs(other - step);
  for (const line of chart.lines.slice(0, MOST_TOOLTIP_LINES)) {
    const at = line.x.reduce((best, x, index) => distance(x) < distance(line.x[best]) ? index : best, 0);
    const over = { seeds: `over ${line.seeds?.[at]} seeds`, interval: "at 95%", steps: "over nearby steps" };
    const hasSpread = line.spread && line.low[at] < line.high[at];
    const spread = hasSpread ? ` (${format(line.low[at])} to ${format(line.high[at])} ${over[line.spread]})` : "";
    const name = [line.label, `step ${formatNumber(line.x[at])}`].filter(Boolean).join(", ");
    withSwatch("div", tooltip, colorOf(line.color), `${name}: ${format(line.y[at])}${spread}`);
  }
  const isNear = mark => Math.abs(plot.valToPos(mark.step, "x") - plot.cursor.left) < 8;
  for (const mark of chart.marks.filter(isNear).slice(0, MOST_TOOLTIP_LINES)) {
    withSwatch("div", tooltip, markColor(mark), `${mark.label}, step ${formatNumber(mark.step)}`);
  }
}
