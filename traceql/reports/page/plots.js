// Plotly's figures, in the page's colours. The toolbar has only what works offline.

import { element, unpack } from "./text.js";

const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

export async function drawPlots(root) {
  const { color } = getComputedStyle(document.body);
  for (const box of root.querySelectorAll(".plot")) {
    box.figure ??= JSON.parse(await unpack(box.dataset.figure));
    await new Promise((resume) => setTimeout(resume, 50)); // the timeline answers in between
    // Plotly takes a second to start, so it does not hold up the page's opening.
    if (!window.Plotly) document.head.append(element("script", { text: document.getElementById("plotly").text }));
    const { data, layout } = box.figure;
    for (const axis of [layout.xaxis, layout.yaxis])
      Object.assign(axis, { gridcolor: "#8883", zerolinecolor: "#8886" });
    await window.Plotly.react(
      box,
      data,
      { ...layout, paper_bgcolor: "#0000", plot_bgcolor: "#0000", font: { color } },
      PLOT_CONFIG,
    );
  }
}
