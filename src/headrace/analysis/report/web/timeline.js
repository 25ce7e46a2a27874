// Draws each role's share of time in each state, between one usage record and the next.
"use strict";

// The label and the colour of each state. Work is coloured, and waiting is grey.
const STATES = {
  generating: ["generating", "#1b9e77"],
  environment: ["environment", "#a6d854"],
  agent: ["agent", "#66c2e0"],
  reward: ["reward", "#e6ab02"],
  wait_for_teacher: ["teacher", "#d95f02"],
  run_training: ["training", "#2166ac"],
  convert_to_training_input: ["training", "#2166ac"],
  sync_weights: ["weights", "#7570b3"],
  weights: ["weights", "#7570b3"],
  eval: ["evaluating", "#e7298a"],
  evaluating: ["evaluating", "#e7298a"],
  save_checkpoints: ["saving", "#a6611a"],
  save_hf_model: ["saving", "#a6611a"],
  bookkeeping: ["other", "#4d5663"],
  caller: ["other", "#4d5663"],
  paused: ["paused", "#aab2bd"],
  wait_for_generation_buffer: ["waiting or blocked", "#e1e5ea"],
  blocked: ["waiting or blocked", "#e1e5ea"],
};
const ROLES_SHOWN = 9;

// Returns a role's intervals, each with the share of its time by the label of the state.
function intervalsOf(records) {
  const total = record => Object.values(record.states).reduce((sum, seconds) => sum + seconds, 0);
  return records.slice(1).flatMap((later, at) => {
    const earlier = records[at], seconds = later.time - earlier.time, shares = new Map();
    // Leave out intervals with a restart, in which a role's totals do not match the time that passed.
    if (!(Math.abs((total(later) - total(earlier)) / seconds - 1) < 0.1)) return [];
    for (const [state, [label]] of Object.entries(STATES)) {
      const share = ((later.states[state] ?? 0) - (earlier.states[state] ?? 0)) / seconds;
      if (share > 0) shares.set(label, (shares.get(label) ?? 0) + share);
    }
    return [{ from: earlier.time, to: later.time, shares }];
  });
}

function addTimeline(parent, usage) {
  const roles = Object.keys(usage).sort().slice(0, ROLES_SHOWN);
  const rows = roles.map(role => intervalsOf(usage[role])), all = rows.flat();
  if (!all.length) return;
  const start = Math.min(...all.map(({ from }) => from)), end = Math.max(...all.map(({ to }) => to));
  const [unit, size] = end - start > 7200 ? ["h", 3600] : end - start > 300 ? ["min", 60] : ["s", 1];
  const colors = new Map(Object.values(STATES));

  function drawRows(plot) {
    const { ctx, bbox } = plot, height = bbox.height / roles.length;
    const xOf = time => Math.round(plot.valToPos((time - start) / size, "x", true));
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    rows.forEach((intervals, row) => {
      for (const { from, to, shares } of intervals) {
        let bottom = bbox.top + height * (row + 0.95);
        for (const [label, share] of shares) {
          const tall = 0.9 * height * share;
          ctx.fillStyle = colors.get(label);
          ctx.fillRect(xOf(from), bottom -= tall, xOf(to) - xOf(from), tall);
        }
      }
    });
    ctx.restore();
  }

  function describe(plot, x, tooltip) {
    const row = Math.floor(plot.posToVal(plot.cursor.top, "y")), time = start + x * size;
    const interval = rows[row]?.find(({ from, to }) => from <= time && time <= to);
    if (!interval) return;
    element("div", tooltip, roles[row]);
    for (const [label, share] of interval.shares) {
      if (share >= 0.005) withSwatch("div", tooltip, colors.get(label), `${Math.round(100 * share)}% ${label}`);
    }
  }

  addPlot(parent, {
    title: "How each role spent its time",
    legend: [...colors].filter(([label]) => all.some(({ shares }) => shares.has(label))),
    height: 30 + 56 * roles.length,
    table: [[0, (end - start) / size], [0, 0]],
    describe,
    options: {
      series: [{}, { points: { show: false } }],
      padding: [6, 14, 0, 0],
      scales: { x: { time: false }, y: { range: [0, roles.length], dir: -1 } },
      axes: [
        { ...AXIS, size: 22, space: 70, grid: { show: false }, values: (_, ticks) => ticks.map(tick => `${formatNumber(tick)} ${unit}`) },
        { ...AXIS, size: 72, grid: { show: false }, splits: roles.map((_, row) => row + 0.5), values: () => roles },
      ],
      hooks: { draw: [drawRows] },
    },
  });
}
