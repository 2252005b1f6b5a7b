// Draws page.json, or the record that a report holds. Text from the job only ever goes into text nodes.
"use strict";

const CELLS = {t: "running", w: "waiting", x: "at fault", m: "absent", d: "done"};
const TINTS = {RUNNING: "t", SUCCEEDED: "d", FAILED: "x", STOPPED: "m"};
const byId = (id) => document.getElementById(id);
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], {hour12: false});
const brief = (value) => Number(value.toPrecision(3)).toLocaleString("en");
let shownIncidents = "";

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function drawMap({cells, names}) {
  const canvas = byId("map");
  const width = canvas.clientWidth;
  const labelled = cells.length <= 48;
  const side = Math.max(2, Math.min(26, Math.floor(Math.sqrt((width * 220) / cells.length))));
  const [w, h, gap] = labelled ? [100, 50, 6] : [side, side, side > 3 ? 1 : 0];
  const columns = Math.max(1, Math.floor(width / w));
  canvas.width = width * devicePixelRatio;
  canvas.height = Math.ceil(cells.length / columns) * h * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "13px system-ui, sans-serif";
  const groups = Object.fromEntries(Object.keys(CELLS).map((key) => [key, []]));
  [...cells].forEach((key, index) => groups[key].push(index));
  // Faults come last and large, so that one among thousands stands out.
  for (const key of "tdmwx") {
    const colour = style.getPropertyValue(`--${key}`);
    const grow = key === "x" && h < 10 ? 3 : 0;
    for (const index of groups[key]) {
      const [x, y] = [(index % columns) * w, Math.floor(index / columns) * h];
      pen.fillStyle = colour;
      pen.fillRect(x - grow, y - grow, w - gap + 2 * grow, h - gap + 2 * grow);
      pen.fillStyle = "#fff";
      if (labelled) names[index].forEach((line, row) => pen.fillText(line, x + 8, y + 18 + 17 * row, w - 20));
    }
  }
  canvas.onmousemove = ({offsetX, offsetY}) => {
    const index = Math.floor(offsetY / h) * columns + Math.floor(offsetX / w);
    canvas.title = cells[index] ? `${names[index]?.join(", ") ?? `place ${index}`}: ${CELLS[cells[index]]}` : "";
  };
  const present = Object.keys(CELLS).filter((key) => groups[key].length > 0);
  byId("legend").replaceChildren(...present.map((key) =>
    element("span", "", element("i", key), `${groups[key].length.toLocaleString("en")} ${CELLS[key]}`)));
}

// Short enough for an axis, whatever the value.
function tickLabel(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 0.01)) return value.toExponential(1);
  return value.toLocaleString("en", {notation: "compact", maximumSignificantDigits: 3});
}

function drawCurve(id, {samples, incidents}, column) {
  const points = samples.filter((sample) => Number.isFinite(sample[column]));
  const values = points.map((sample) => sample[column]);
  if (points.length < 2 || values.every((value) => value === 0)) {
    return byId(id).replaceChildren(shape("text", {x: 0, y: 14}, "Nothing reported yet."));
  }
  const [start, end] = [points[0][0], points.at(-1)[0]];
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const x = (time) => 52 + (344 * (time - start)) / (end - start);
  const y = (value) => 148 - (138 * (value - low)) / (high - low);
  byId(id).replaceChildren(
    ...[low, (low + high) / 2, high].flatMap((value) => [
      shape("line", {class: "axis", x1: 52, x2: 396, y1: y(value), y2: y(value)}),
      shape("text", {x: 46, y: y(value) + 4, "text-anchor": "end"}, tickLabel(value))]),
    shape("text", {x: 52, y: 166}, clock(start)),
    shape("text", {x: 396, y: 166, "text-anchor": "end"}, clock(end)),
    ...incidents.filter(({time}) => time >= start && time <= end).flatMap(({time, id: number}) => [
      shape("line", {class: "mark", x1: x(time), x2: x(time), y1: 10, y2: 148}),
      shape("text", {x: x(time) - 3, y: 22, "text-anchor": "end"}, `#${number}`)]),
    shape("polyline", {class: "curve", points: points.map((sample) => `${x(sample[0])},${y(sample[column])}`).join(" ")}));
}

function stretch(className, share) {
  const node = element("span", className);
  node.style.width = `${100 * share}%`;
  return node;
}

function drawBars({bars, timed}) {
  const longest = Math.max(...bars.map(([, compute, wait]) => compute + wait));
  const part = (className, seconds) => stretch(className, seconds / longest);
  byId("bars-title").textContent = `Computing + waiting in a step${timed > bars.length ? `, the ${bars.length} slowest` : ""}`;
  byId("bars").replaceChildren(...bars.map(([rank, compute, wait]) => element("div", "bar",
    element("span", "", `rank ${rank}`), element("div", "", part("t", compute), part("w", wait)),
    element("span", "", `${brief(1000 * compute)} + ${brief(1000 * wait)} ms`))));
  if (bars.length === 0) byId("bars").append(element("span", "empty", "Resident and PyTorch ranks report this once they train."));
}

function drawIncidents({incidents}) {
  // Only the headings count on. The rest is left alone, so that it can be selected and scrolled.
  const bodies = JSON.stringify(incidents.map(({summary, duration, ...rest}) => rest));
  if (shownIncidents !== (shownIncidents = bodies)) layOutIncidents(incidents);
  byId("incidents").querySelectorAll("article > p").forEach((heading, index) => {
    const {id, time, open, duration, summary} = incidents[index];
    const text = `#${id} at ${clock(time)}${open ? `, open for ${Math.floor(duration)} s` : ""}: ${summary}`;
    if (heading.textContent !== text) heading.textContent = text;
  });
}

function layOutIncidents(incidents) {
  byId("incidents").replaceChildren(...incidents.map((incident) => {
    const steps = incident.steps_lost_known ? incident.steps_lost : "an unknown number of";
    const cost = incident.seconds > 0 ? `${incident.cost} It lost ${steps} steps.` : "";
    const rows = [["Culprit", incident.culprits.join(", ") || "The evidence singles out nobody."],
      ["Evidence", incident.evidence, "code"], ["Stack", incident.stack, "code"],
      ["Remedy", incident.remedy], ["Action", incident.action], ["Replay", incident.replay],
      ["Cost", cost]];
    return element("article", incident.open ? "open" : "",
      element("p", ""),
      element("dl", "", ...rows.filter(([, text]) => text).flatMap(([name, text, className = ""]) =>
        [element("dt", "", name), element("dd", className, text.trimEnd())])));
  }));
  if (incidents.length === 0) byId("incidents").append(element("span", "empty", "None."));
}

function draw(data) {
  const troubled = data.state === "RUNNING" && data.incidents.some(({open}) => open);
  document.title = `${data.state} - ${data.job} - Rollcall`;
  byId("state").textContent = data.state;
  byId("state").className = `badge ${(!troubled && TINTS[data.state]) || "w"}`;
  byId("summary").textContent = data.summary;
  byId("facts").textContent = [`Job ${data.job}`, ...(data.generation === 0 ? [] : [`generation ${data.generation}`,
    `${data.restarts} of ${data.max_restarts} restarts`, `${brief(100 * data.useful_share)}% useful time`]),
    ...(data.safe_step > 0 ? [`safe at step ${data.safe_step}`] : []),
    ...(data.saved_step > 0 ? [`checkpoint at step ${data.saved_step}`] : [])].join(" \u00b7 ");
  const countsSamples = data.samples.some((sample) => sample[2] > 0);
  byId("rate-title").textContent = countsSamples ? "Samples a second" : "Steps a second";
  drawMap(data);
  drawCurve("loss", data, 1);
  drawCurve("rate", data, countsSamples ? 2 : 3);
  drawBars(data);
  drawIncidents(data);
}

function span(seconds) {
  if (seconds < 120) return `${brief(seconds)} s`;
  return seconds < 7200 ? `${brief(seconds / 60)} min` : `${brief(seconds / 3600)} h`;
}

function drawRecord({run, started, written, ended, time}) {
  const date = (seconds) => new Date(seconds * 1000).toLocaleString([], {hour12: false});
  const total = written - started || 1;
  byId("facts").textContent += ` \u00b7 run ${run}, from ${date(started)} for ${span(written - started)}`;
  byId("notice").textContent = `No outcome was recorded. This is how it stood at ${date(written)}.`;
  byId("notice").hidden = ended;
  byId("time-section").hidden = false;
  byId("time").replaceChildren(...time.map(([name, seconds, colour]) => element("div", "bar",
    element("span", "", name), element("div", "", stretch(colour, seconds / total)),
    element("span", "", `${span(seconds)}, ${Math.round((100 * seconds) / total)}%`))));
}

async function refresh() {
  let notice = "";
  try {
    const secret = new URLSearchParams(location.hash.slice(1)).get("secret");
    const reply = await fetch("page.json", {headers: secret ? {Authorization: `Bearer ${secret}`} : {}});
    if (reply.ok) draw(await reply.json());
    else notice = `The job cannot be shown: ${await reply.text()}`;
  } catch {
    notice = "The coordinator does not answer. This is the last that it said.";
  }
  byId("notice").textContent = notice;
  byId("notice").hidden = !notice;
  setTimeout(refresh, 1000);
}

if (byId("record")) {
  const data = JSON.parse(byId("record").textContent);
  draw(data);
  drawRecord(data.record);
  window.onresize = () => drawMap(data);
} else {
  refresh();
}
