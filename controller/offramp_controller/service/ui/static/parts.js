// Small parts of the page. Text only ever becomes a text node, so no name can be taken for markup.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Leaves the same text alone, so that it can be selected, and a screen reader says it once.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export const NONE = "–";
export const count = (n) => n.toLocaleString("en");
export const amount = (n) => n.toLocaleString("en", { maximumSignificantDigits: 4 });
export const sum = (numbers) => numbers.reduce((total, n) => total + (n ?? 0), 0);

export function percent(share) {
  if (share === null) return NONE;
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

export function duration(seconds) {
  if (seconds === null) return NONE;
  if (seconds >= 7200) return `${Math.round(seconds / 3600)} h`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  if (seconds >= 0.9995) return `${Number(seconds.toPrecision(3))} s`;
  return `${Number((1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}

// Each of `fills` is a class and a share of the bar's length.
export function bar(...fills) {
  const parts = fills.map(([className, share]) => {
    const part = element("i", className);
    part.style.width = `${100 * Math.min(share, 1)}%`;
    return part;
  });
  return element("span", "bar", ...parts);
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// `points` are pairs of an age and a value, the oldest first. A null value leaves a gap.
export function chart(points, { spanS, leastTop, label, threshold }) {
  const highest = Math.max(leastTop, ...points.map(([, value]) => value ?? 0));
  const top = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100].find((step) => step >= highest);
  const x = (age) => (100 - (100 * age) / spanS).toFixed(2);
  const y = (value) => (100 - (100 * value) / top).toFixed(2);
  const runs = [[]];
  for (const [age, value] of points) {
    if (value === null) runs.push([]);
    else if (age <= spanS) runs.at(-1).push([x(age), y(value)]);
  }
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  plot.setAttribute("aria-label", `A chart of the last ${duration(spanS)}`);
  plot.append(shape("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }));
  if (threshold) plot.append(shape("path", { class: "threshold", d: `M0,${y(threshold)}H100` }));
  for (const run of runs.filter((each) => each.length)) {
    const line = `M${run.join("L")}h0`;
    plot.append(shape("path", { class: "area", d: `${line}V100H${run[0][0]}Z` }));
    plot.append(shape("path", { class: "line", d: line }));
  }
  const marks = (className, texts) =>
    element("div", className, ...texts.map((text) => element("span", "", text)));
  return [
    marks("levels", [top, top / 2, 0].map(label)),
    plot,
    marks("times", [`${duration(spanS)} ago`, "now"]),
  ];
}
