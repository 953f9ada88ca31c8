// Colours each step of the rows by the chosen unit. The data only ever becomes text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [layer, unit, signal] = ["layer", "unit", "signal"].map(byId);
const cells = [];

function add(parent, tag, attributes = {}, text = "") {
  const drawn = ["svg", "rect", "path"].includes(tag);
  const space = drawn ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = parent.appendChild(document.createElementNS(space, tag));
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  element.textContent = text;
  return element;
}

function outline(heights, width) {
  const point = (height, i) =>
    `${heights[i - 1] == null ? "M" : "L"}${((i + 0.5) * width) / heights.length} ${0.95 - 0.9 * height}`;
  return heights.map((height, i) => (height === null ? "" : point(height, i))).join("");
}

function addChart(box, row) {
  const inks = ["#0f172a", "#15803d", "#a21caf", "#78716c"];
  const legend = add(box, "div", { class: "legend" });
  const chart = add(box, "div", { class: "chart" });
  const addLabels = (name, texts) => {
    const labels = add(chart, "div", { class: name });
    for (const text of texts) add(labels, "span", {}, text);
  };
  addLabels("unit", [row.unit]);
  addLabels("range", row.range);
  const svg = add(chart, "svg", { viewBox: `0 0 ${row.steps} 1`, preserveAspectRatio: "none" });
  for (let x = 0; x < row.steps; x++) cells.push(add(svg, "rect", { x, width: 1, height: 1 }));
  row.curves.forEach(({ name, heights }, i) => {
    add(svg, "path", { d: outline(heights, row.steps), stroke: inks[i] });
    add(legend, "span", { style: `color: ${inks[i]}` }, `— ${name}`);
  });
  if (row.more) add(legend, "span", { class: "quiet" }, `and ${row.more} more, not drawn`);
  addLabels("ticks", row.ticks);
  addLabels("axis", [row.axis]);
}

for (const row of data.rows) {
  const box = add(byId("rows"), "div", { class: "row" });
  add(box, "div", { class: "quiet" }, row.title);
  if (row.tokens) {
    const text = add(box, "div", { class: "text" });
    for (const token of row.tokens) cells.push(add(text, "span", {}, token.replace("\n", " \n")));
  } else {
    addChart(box, row);
  }
}

const offer = (select, values) => select.replaceChildren(...values.map((v) => new Option(v)));

function listUnits() {
  const own = data.layers[layer.selectedIndex];
  offer(unit, own.units);
  unit.value = own.first;
}

function colour() {
  const own = data.layers[layer.selectedIndex], i = unit.selectedIndex;
  const values = own.signals[signal.value], scale = values.scales[i];
  values.bytes ??= atob(values.codes);
  cells.forEach((cell, step) => {
    const value = ((values.bytes.charCodeAt(i * data.steps + step) << 24) >> 24) / 127;
    const hue = value < 0 ? "234 88 12" : "37 99 235";
    cell.style.setProperty("--colour", `rgb(${hue} / ${0.7 * Math.abs(value)})`);
    cell.setAttribute("title", (value * scale).toFixed(2));
  });
  [byId("lowest").textContent, byId("highest").textContent] = [`−${scale}`, `+${scale}`];
  byId("about").textContent =
    (own.memory ? ` Memory time ${own.memory[i]}.` : "") +
    (own.units.length < own.size ? ` The ${own.units.length} liveliest of ${own.size} units.` : "");
}

function show(wanted) {
  layer.value = wanted.layer;
  listUnits();
  [unit.value, signal.value] = [wanted.unit, wanted.signal];
  colour();
}

offer(layer, data.layers.map((own) => own.name));
offer(signal, data.signals);
layer.addEventListener("change", listUnits);
for (const select of [layer, unit, signal]) select.addEventListener("change", colour);
const buttons = document.querySelectorAll("button");
for (const button of buttons) button.addEventListener("click", () => show(button.dataset));
show(buttons[0]?.dataset ?? { layer: layer.value, unit: data.layers[0].first, signal: "hidden" });
