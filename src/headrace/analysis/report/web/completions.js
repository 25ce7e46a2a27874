// Shows the held-out answers before and after training, and the training completions.
"use strict";
const ROWS_AT_FIRST = 4, ROWS_PER_CLICK = 50;

function addCompletion(parent, completion, step) {
  const outcome = completion.correct === null ? "" : completion.correct ? "right" : "wrong";
  const box = element("div", parent, "", `answer ${outcome}`), about = element("p", box, "", "quiet");
  const { reward, reason, right, samples } = completion;
  if (step !== undefined) about.append(`Step ${formatNumber(step)} · `);
  if (outcome) {
    element("span", about, outcome, "state");
    about.append(samples > 1 ? ` (${right} of ${samples} samples right) · ` : " · ");
  }
  about.append(reward === null ? "not scored" : `reward ${formatNumber(reward)}`, reason ? ` · ${reason}` : "");
  if (completion.text) element("pre", box, completion.text);
  else element("p", box, "(empty)", "quiet");
}

function showRows(filter, steps, count) {
  const list = byId("rows"), rows = filter.rows.slice(0, count);
  list.replaceChildren();
  for (const row of rows) {
    const article = element("article", list, "", "row");
    element("p", article, row.set === "eval" ? `Row ${row.row}` : `Row ${row.row} of ${row.set}`, "quiet");
    element("pre", article, row.prompt, "quoted");
    const pair = element("div", article, "", "pair");
    row.answers.forEach((answer, at) => addCompletion(pair, answer, steps[at]));
  }
  if (rows.length === filter.count) return;
  const hasMore = rows.length < filter.rows.length, footer = element("p", list, "", "quiet");
  footer.append(`Showing ${rows.length} of ${formatNumber(filter.count)}. `);
  if (hasMore) element("button", footer, "Show more").onclick = () => showRows(filter, steps, count + ROWS_PER_CLICK);
  else footer.append("The rest are in the run's evals folder.");
}

function addAnswers({ filters, steps }) {
  const buttons = filters.map(filter => {
    const button = element("button", byId("filters"), `${filter.name} (${formatNumber(filter.count)})`);
    button.disabled = !filter.count;
    button.onclick = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      showRows(filter, steps, ROWS_AT_FIRST);
    };
    return button;
  });
  buttons.find(button => !button.disabled)?.click();
}

function addGroups(groups) {
  const slider = byId("group");
  slider.oninput = () => {
    const group = groups[slider.value];
    byId("about").textContent = `Step ${group.step} · row ${group.row} · ${group.ending?.replace("_", " ")}`;
    byId("prompt").textContent = group.prompt;
    byId("texts").replaceChildren();
    for (const completion of group.completions) addCompletion(byId("texts"), completion);
  };
  slider.oninput();
}
