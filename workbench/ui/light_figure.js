// plotly's widget, from the script that all charts share.

// plotly would send the kernel every hover, which takes time from a measurement. Its clicks go the same way, as state,
// where the next hover overwrites one that is still queued.
const withoutPointer = (model) =>
  Object.create(model, { set: { value: (key, value) => key === "_js2py_pointsCallback" || model.set(key, value) } });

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
  async render(given) {
    const { el, model } = given;
    const context = { ...given, model: withoutPointer(model) };
    while (!globalThis.workbenchPlotly) await new Promise((wake) => setTimeout(wake, 50));
    const exported = (await globalThis.workbenchPlotly).default;
    const plotly = typeof exported === "function" ? await exported() : exported;
    await plotly.initialize?.(context);
    const remove = await plotly.render(context);
    el.onclick = (event) => {
      const cell = cellAt(el, event);
      if (cell) model.send({ cell });
    };
    // plotly 6.0 follows only the window's size, so a figure that is drawn before it has a width stays at 700 px.
    const observer = new ResizeObserver(() => {
      if (el.clientWidth && el.clientWidth !== el._fullLayout?.width) window.dispatchEvent(new Event("resize"));
    });
    observer.observe(el);
    return () => (observer.disconnect(), remove?.());
  },
};
