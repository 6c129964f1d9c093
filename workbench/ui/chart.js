// Draws the model's figure with the plotly.js that all charts share, as wide as its box or as its own width.
// chart.py puts report/cell_at.js before this.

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
      return Plotly.react(el, data, { ...layout, width: Math.max(width, layout.width ?? 0), autosize: false }, { displayModeBar: false });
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
