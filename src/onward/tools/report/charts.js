// One chart for each logged name, with a line for each run and split. Text is only ever set as text.
"use strict";

const WIDTH = 600, HEIGHT = 260, LEFT = 56, RIGHT = 578, TOP = 18, BOTTOM = 238;
const COLOURS = ["#3b7dd8", "#e8782a", "#2a9d6f", "#9467bd", "#d6454a", "#17a2b8", "#8c6d46", "#7f8c1f"];
const DASHES = ["", "6 3", "2 2", "8 2 2 2"];
const FEW_POINTS = 40, NEAR = 8;

const runs = JSON.parse(document.getElementById("data").textContent);
const splits = [...new Set(["train", "valid", ...runs.flatMap(run => run.curves.map(curve => curve.split))])];
const SVG = document.getElementById("blank").namespaceURI;
const tip = document.getElementById("tip");
let zoom = null;

function add(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const node = isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function colourOf(number) {
  return COLOURS[number] ?? `hsl(${number * 137.5} 55% 50%)`;
}

function shown(value, digits) {
  const size = Math.abs(value);
  if (!Number.isFinite(value) || !value) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return size < 1e-3 || size >= 1e7 ? rounded.toExponential() : String(rounded);
}

function ticks(low, high, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(least, [1, 2, 5, 10].find(factor => (high - low) / (factor * power) <= 6) * power);
  return Array.from({length: 7}, (_, n) => (Math.ceil(low / gap) + n) * gap).filter(tick => tick <= high);
}

function extent(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

function nearest(items, distance) {
  return items.reduce((best, item) => (!best || distance(item) < distance(best) ? item : best), null);
}

class Chart {
  constructor(name, lines) {
    this.lines = lines;
    const box = add(document.getElementById("charts"), "section", {class: "chart"});
    const label = add(add(box, "h3", {}, name), "label");
    this.isLog = add(label, "input", {type: "checkbox"});
    label.append("log");
    this.svg = add(box, "svg", {class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name});
    const legend = add(box, "p", {class: "legend"});
    for (const line of lines.slice(0, 12)) {
      const entry = add(legend, "span");
      add(add(entry, "svg", {width: 26, height: 8}), "path", {d: "M0 4H22", "stroke-width": 2, ...line.pen});
      entry.append(line.label);
    }
    this.isLog.onchange = () => this.draw();
    this.svg.onpointermove = event => this.point(event);
    this.svg.onpointerdown = event => this.beginDrag(event);
    this.svg.onpointerup = event => this.endDrag(event);
    this.svg.onpointerleave = () => { tip.hidden = true; this.overlay?.replaceChildren(); };
    this.svg.ondblclick = () => { zoom = null; drawAll(); };
    // A run may log hundreds of names, so only those in sight are drawn.
    new IntersectionObserver(entries => {
      this.isInSight = entries.at(-1).isIntersecting;
      if (this.isInSight) this.draw();
    }, {rootMargin: "1500px"}).observe(box);
  }

  draw() {
    this.svg.replaceChildren();
    this.visible = this.lines.filter(line => line.run.box.checked);
    const whole = extent(this.visible.flatMap(line => [line.points[0].step, line.points.at(-1).step]));
    const [first, end] = zoom ?? (this.visible.length ? whole : [0, 1]), last = Math.max(end, first + 1);
    this.x = step => LEFT + (step - first) / (last - first) * (RIGHT - LEFT);
    this.stepAt = x => first + (x - LEFT) / (RIGHT - LEFT) * (last - first);
    const isInside = item => item.step >= first && item.step <= last;
    for (const line of this.visible) line.inside = line.points.filter(isInside);
    this.marks = [...new Set(this.visible.map(line => line.run))].flatMap(run => run.marks.filter(isInside));

    for (const tick of ticks(first, last, 1)) {
      const place = {class: "tick", x: this.x(tick), y: HEIGHT - 6, "text-anchor": "middle"};
      add(this.svg, "text", place, tick.toLocaleString("en", {notation: last - first > 3e5 ? "compact" : undefined}));
    }
    this.drawScale();
    for (const kind of ["restart", "change"]) {
      const strokes = this.marks.filter(mark => mark.kind === kind).map(m => `M${this.x(m.step)} ${TOP}V${BOTTOM}`);
      if (strokes.length) add(this.svg, "path", {class: kind, d: strokes.join("")});
    }
    for (const mark of this.marks.filter(mark => mark.kind === "best")) {
      this.drawSign("★", "best", mark.step, runs.length > 1 ? mark.run.colour : "currentColor");
    }
    this.visible.forEach(line => this.drawLine(line));
    this.overlay = add(this.svg, "g");
  }

  drawScale() {
    const scaled = this.isLog.checked ? Math.log10 : value => value;
    const values = this.visible.flatMap(line => line.inside.map(p => scaled(p.value))).filter(Number.isFinite);
    let [low, high] = values.length ? extent(values) : [0, 1];
    const margin = (high - low) / 25 || Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
    const height = value => BOTTOM - (value - low) / (high - low) * (BOTTOM - TOP);
    this.y = value => height(scaled(value));
    for (const tick of ticks(low, high, this.isLog.checked && high - low > 2 ? 1 : 0)) {
      add(this.svg, "path", {class: "grid", d: `M${LEFT} ${height(tick)}H${RIGHT}`});
      const text = this.isLog.checked ? shown(10 ** tick, 3) : shown(tick, 5);
      add(this.svg, "text", {class: "tick", x: LEFT - 6, y: height(tick) + 4, "text-anchor": "end"}, text);
    }
  }

  drawLine(line) {
    const points = line.inside.filter(p => Number.isFinite(this.y(p.value)));
    const places = points.map(p => [this.x(p.step).toFixed(1), this.y(p.value).toFixed(1)]);
    if (places.length) add(this.svg, "path", {class: "curve", d: `M${places.join("L")}`, ...line.pen});
    if (places.length <= FEW_POINTS) {
      for (const [cx, cy] of places) add(this.svg, "circle", {cx, cy, r: 2.5, fill: line.pen.stroke});
    }
    for (const p of line.inside) if (!Number.isFinite(p.value)) this.drawSign("×", "broken", p.step, "currentColor");
  }

  drawSign(sign, kind, step, fill) {
    add(this.svg, "text", {class: kind, x: this.x(step), y: TOP - 4, "text-anchor": "middle", fill}, sign);
  }

  placeOf(event) {
    return new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
  }

  point(event) {
    if (!this.overlay) return;
    const {x, y} = this.placeOf(event);
    this.overlay.replaceChildren();
    if (this.dragStart !== undefined) {
      const span = {x: Math.min(x, this.dragStart), width: Math.abs(x - this.dragStart)};
      add(this.overlay, "rect", {class: "chosen", y: TOP, height: BOTTOM - TOP, ...span});
    }
    tip.replaceChildren();
    const across = item => Math.abs(this.x(item.step) - x);
    const height = p => (Number.isFinite(this.y(p.value)) ? this.y(p.value) : TOP);
    for (const line of this.visible) {
      // Among close points the height decides, or a spike one step wide could not be pointed at.
      const close = line.inside.filter(p => across(p) < NEAR / 2);
      const p = nearest(close, p => Math.hypot(across(p), height(p) - y)) ?? nearest(line.inside, across);
      if (!p) continue;
      add(this.overlay, "circle", {cx: this.x(p.step), cy: height(p), r: 4, fill: line.pen.stroke});
      const row = add(tip, "div");
      add(row, "i", {class: "swatch"}).style.background = line.pen.stroke;
      row.append(`${line.label}, step ${p.step}: `);
      add(row, "b", {}, shown(p.value, 7));
    }
    for (const mark of this.marks.filter(mark => across(mark) < NEAR).slice(0, 8)) {
      add(tip, "div", {class: mark.kind}, `${runs.length > 1 ? `${mark.run.name}, ` : ""}step ${mark.step}: ${mark.text}`);
    }
    tip.hidden = !tip.hasChildNodes();
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(0, Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4))}px`;
  }

  beginDrag(event) {
    this.dragStart = this.placeOf(event).x;
    this.svg.setPointerCapture(event.pointerId);
  }

  endDrag(event) {
    const ends = extent([this.dragStart, this.placeOf(event).x]);
    this.dragStart = undefined;
    if (ends[1] - ends[0] > NEAR) {
      zoom = ends.map(x => Math.max(0, Math.round(this.stepAt(x))));
      drawAll();
    }
  }
}

function drawAll() {
  for (const chart of charts) if (chart.isInSight) chart.draw();
}

// Colour tells the runs apart and dashes the splits. A run on its own has the colours for its splits.
const linesByName = new Map([["loss", []]]);
runs.forEach((run, number) => {
  run.colour = colourOf(number);
  run.box = document.querySelectorAll("#runs input")[number];
  run.box.nextSibling.style.background = run.colour;
  run.box.onchange = drawAll;
  for (const mark of run.marks) mark.run = run;
  for (const {name, split, steps, values} of run.curves) {
    const place = splits.indexOf(split);
    const pen = runs.length > 1 ? {stroke: run.colour, "stroke-dasharray": DASHES[place % DASHES.length]}
                                : {stroke: colourOf(place)};
    const points = steps.map((step, n) => ({step, value: Number(values[n])}));
    if (!linesByName.has(name)) linesByName.set(name, []);
    linesByName.get(name).push({run, pen, points, label: runs.length > 1 ? `${run.name} ${split}` : split});
  }
});
const charts = [...linesByName].filter(([, lines]) => lines.length).map(([name, lines]) => new Chart(name, lines));
if (!charts.length) add(document.getElementById("charts"), "p", {}, "No number has been logged yet.");
