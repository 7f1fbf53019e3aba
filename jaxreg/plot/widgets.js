// The scatter and the line explorer. Column names are inserted as text nodes, never as markup.
const WIDTH = 720;
const HEIGHT = 420;
const LEFT_MARGIN = 78;
const BOTTOM_MARGIN = 46;
const MARGIN = 16;

function appendElement(parent, tag, attributes = {}, text = "") {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(namespace, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

const formatNumber = (value, digits = 6) => String(Number(value.toPrecision(digits)));

const formatWithSeparators = (value) => value.toLocaleString("en", { maximumSignificantDigits: 6 });

// Central moments of columns i and j, over all the rows that have both, not only the sample.
function computeMoments(i, j) {
  const n = DATA.count[i][j];
  const dx = DATA.sum[i][j] / n;
  const dy = DATA.sum[j][i] / n;
  const xx = DATA.squares[i][j] - n * dx * dx;
  const yy = DATA.squares[j][i] - n * dy * dy;
  const xy = DATA.products[i][j] - n * dx * dy;
  const slope = xx > 0 ? xy / xx : 0;
  const x = DATA.means[i] + dx;
  const y = DATA.means[j] + dy;
  return {
    n,
    x,
    y,
    xx,
    yy,
    slope,
    intercept: y - slope * x,
    minimumRss: Math.max(yy - slope * xy, 0),
  };
}

function createScale(values, from, to) {
  const minimum = Math.min(...values);
  const maximum = Math.max(...values);
  const margin = 0.05 * (maximum - minimum || Math.abs(maximum) || 1);
  const low = minimum - margin;
  const high = maximum + margin;
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / 7);
  const ticks = Array.from({ length: 9 }, (_, k) => (Math.ceil(low / step) + k) * step);
  const toPixel = (value) => from + ((value - low) / (high - low)) * (to - from);
  return { low, high, toPixel, ticks: ticks.filter((tick) => tick <= high) };
}

function drawScatter(parent, rows, [xName, yName], n) {
  const svg = appendElement(parent, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  const x = createScale(
    rows.map((row) => row[0]),
    LEFT_MARGIN,
    WIDTH - MARGIN,
  );
  const y = createScale(
    rows.map((row) => row[1]),
    HEIGHT - BOTTOM_MARGIN,
    MARGIN,
  );
  const centered = { "text-anchor": "middle" };
  for (const tick of x.ticks) {
    appendElement(svg, "path", {
      class: "grid",
      d: `M${x.toPixel(tick)} ${MARGIN}V${HEIGHT - BOTTOM_MARGIN}`,
    });
    appendElement(
      svg,
      "text",
      { x: x.toPixel(tick), y: HEIGHT - BOTTOM_MARGIN + 16, ...centered },
      formatNumber(tick, 12),
    );
  }
  for (const tick of y.ticks) {
    appendElement(svg, "path", {
      class: "grid",
      d: `M${LEFT_MARGIN} ${y.toPixel(tick)}H${WIDTH - MARGIN}`,
    });
    appendElement(
      svg,
      "text",
      { x: LEFT_MARGIN - 6, y: y.toPixel(tick) + 4, "text-anchor": "end" },
      formatNumber(tick, 12),
    );
  }
  appendElement(svg, "text", { x: (WIDTH + LEFT_MARGIN) / 2, y: HEIGHT - 6, ...centered }, xName);
  appendElement(
    svg,
    "text",
    { transform: `translate(14 ${(HEIGHT - BOTTOM_MARGIN) / 2}) rotate(-90)`, ...centered },
    yName,
  );
  // An inner svg clips the lines to the plot.
  const box = {
    x: LEFT_MARGIN,
    y: MARGIN,
    width: WIDTH - MARGIN - LEFT_MARGIN,
    height: HEIGHT - BOTTOM_MARGIN - MARGIN,
  };
  const plot = appendElement(svg, "svg", { ...box, viewBox: Object.values(box).join(" ") });
  const sample =
    rows.length < n
      ? `Showing ${rows.length.toLocaleString("en")} of ${n.toLocaleString("en")} rows. `
      : "";
  const hover = appendElement(
    parent,
    "p",
    { class: "hover" },
    `${sample}Point at a dot for its values.`,
  );
  for (const [a, b] of rows) {
    const dot = appendElement(plot, "circle", {
      cx: x.toPixel(a),
      cy: y.toPixel(b),
      r: rows.length > 500 ? 2.2 : 3.2,
    });
    const text = `${xName} = ${a}, ${yName} = ${b}`;
    appendElement(dot, "title", {}, text);
    dot.onpointerenter = () => (hover.textContent = text);
  }
  return { plot, x, y };
}

function appendSlider(parent, name, center, radius, value) {
  const label = appendElement(parent, "label", { class: "slider" }, name);
  const range = {
    type: "range",
    name,
    min: center - radius,
    max: center + radius,
    step: "any",
    value,
  };
  return [appendElement(label, "input", range), appendElement(label, "output")];
}

function drawLine(parent, rows, { plot, x, y }, moments) {
  const formatLinePath = (a, b) =>
    `M${[x.low, x.high].map((v) => `${x.toPixel(v)} ${y.toPixel(a + b * v)}`).join("L")}`;
  const residuals = appendElement(plot, "path", { class: "residuals" });
  appendElement(plot, "path", {
    class: "best",
    d: formatLinePath(moments.intercept, moments.slope),
  });
  const line = appendElement(plot, "path", { class: "line" });
  const yStd = Math.sqrt(moments.yy / moments.n) || 1;
  const slopeRadius = moments.xx > 0 ? 1.5 * yStd * Math.sqrt(moments.n / moments.xx) : 1;
  const sliders = [
    appendSlider(
      parent,
      "intercept",
      moments.intercept,
      3 * yStd + slopeRadius * Math.abs(moments.x),
      moments.y,
    ),
    appendSlider(parent, "slope", moments.slope, slopeRadius, 0),
  ];
  const sums = appendElement(
    parent,
    "p",
    {},
    `Sum of squared residuals over ${moments.n.toLocaleString("en")} rows: `,
  );
  const currentRss = appendElement(sums, "b", { class: "current-rss" });
  sums.append(" for your line, and ");
  appendElement(sums, "b", { class: "optimal-rss" }, formatWithSeparators(moments.minimumRss));
  sums.append(" for the best (dashed). ");

  function updateLine() {
    const [a, b] = sliders.map(([input]) => input.valueAsNumber);
    for (const [input, output] of sliders)
      output.textContent = formatNumber(input.valueAsNumber, 5);
    line.setAttribute("d", formatLinePath(a, b));
    residuals.setAttribute(
      "d",
      rows.map(([u, v]) => `M${x.toPixel(u)} ${y.toPixel(v)}V${y.toPixel(a + b * u)}`).join(""),
    );
    currentRss.textContent = formatWithSeparators(
      moments.minimumRss +
        moments.xx * (b - moments.slope) ** 2 +
        moments.n * (a + b * moments.x - moments.y) ** 2,
    );
  }
  for (const [input] of sliders) input.oninput = updateLine;
  appendElement(sums, "button", {}, "Go to the best").onclick = () => {
    [sliders[0][0].value, sliders[1][0].value] = [moments.intercept, moments.slope];
    updateLine();
  };
  updateLine();
}

for (const widget of document.querySelectorAll(".widget")) {
  const menus = ["x", "y"].map((name, k) => {
    const menu = appendElement(appendElement(widget, "label", {}, name), "select", { name });
    for (const column of DATA.names) appendElement(menu, "option", {}, column);
    menu.selectedIndex = DATA.selected[k];
    menu.onchange = drawWidget;
    return menu;
  });
  const body = appendElement(widget, "div");

  function drawWidget() {
    const [i, j] = menus.map((menu) => menu.selectedIndex);
    const moments = computeMoments(i, j);
    const rows = DATA.columns[i]
      .map((a, k) => [a, DATA.columns[j][k]])
      .filter((row) => !row.includes(null));
    body.replaceChildren();
    if (!rows.length) return appendElement(body, "p", {}, "No row has both of these columns.");
    const scatter = drawScatter(body, rows, [DATA.names[i], DATA.names[j]], moments.n);
    if (widget.id === "explorer") drawLine(body, rows, scatter, moments);
  }
  drawWidget();
}
