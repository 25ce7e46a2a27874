// What the page's scripts share. Text from a run is only ever set as `textContent`, never as HTML.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = id => document.getElementById(id);

const PALETTE = [
  "#2166ac", "#d6731a", "#1b9e77", "#9254c8", "#d6337f", "#8c6d31",
  "#17a9c9", "#3d4450", "#8fae1b", "#e0b000", "#8f9ff0", "#f08a80",
];
const colorOf = index => PALETTE[index % PALETTE.length];

function element(tag, parent, text = "", className = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { textContent: text, className }));
}

function withSwatch(tag, parent, color, text) {
  const entry = element(tag, parent);
  element("span", entry, "", "swatch").style.background = color;
  entry.append(text);
}

function formatNumber(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return (+value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

const formatShare = value => `${formatNumber(+(100 * value).toPrecision(3))}%`;
