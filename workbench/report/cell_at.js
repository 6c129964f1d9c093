// The column and row of the last trace, a heat map, under a click. plotly's own click needs a hovered point, and has
// none if the button goes down as the pointer arrives.
function cellAt(plot, event) {
  const trace = plot._fullData?.at(-1);
  if (trace?.type !== "heatmap" || event.target.dataset.subplot !== trace.xaxis + trace.yaxis) return;
  const { xaxis, yaxis } = plot._fullLayout._plots[event.target.dataset.subplot];
  const { left, top } = event.target.getBoundingClientRect();
  return { column: Math.round(xaxis.p2c(event.clientX - left)), row: Math.round(yaxis.p2c(event.clientY - top)) };
}
