// Draws the model's figure with the plotly.js that all charts share, as wide as its box.

// The column and row of the last trace, a heat map, under a click. plotly's own click needs a hovered point, and has
// none if the button goes down as the pointer arrives.
function cellAt(plot, event) {
  const trace = plot._fullData?.at(-1);
  if (trace?.type !== "heatmap" || event.target.dataset.subplot !== trace.xaxis + trace.yaxis) return;
  const { xaxis, yaxis } = plot._fullLayout._plots[event.target.dataset.subplot];
  const { left, top } = event.target.getBoundingClientRect();
  return { column: Math.round(xaxis.p2c(event.clientX - left)), row: Math.round(yaxis.p2c(event.clientY - top)) };
}

export default {
  async render({ el, model }) {
    while (!globalThis.workbenchPlotlyJs) await new Promise((wake) => setTimeout(wake, 50));
    const Plotly = await globalThis.workbenchPlotlyJs;
    let drawing = Promise.resolve();
    let drawn = {};

    // plotly draws in steps, so drawings take turns. A chart in a hidden tab has no width, and waits for one.
    const react = () => {
      const [figure, width] = [model.get("figure"), el.clientWidth];
      if (!width || (figure === drawn.figure && width === drawn.width)) return;
      drawn = { figure, width };
      const { data, layout } = JSON.parse(figure);
      return Plotly.react(el, data, { ...layout, width, autosize: false }, { displayModeBar: false });
    };
    const draw = () => (drawing = drawing.then(react).catch((error) => console.error(error)));

    model.on("change:figure", draw);
    const observer = new ResizeObserver(draw);
    observer.observe(el);
    el.onclick = (event) => {
      const cell = cellAt(el, event);
      if (cell) model.send({ cell });
    };
    return () => (model.off("change:figure", draw), observer.disconnect(), Plotly.purge(el));
  },
};
