// Writes the panel's runs into its cell's outputs, through extensions/launcher, with each main chart as a picture.

const WIDTH = 900;
const pause = () => new Promise((wake) => setTimeout(wake, 100));

async function pictureOf({ figure, alt }) {
  const Plotly = await globalThis.workbenchPlotlyJs;
  // A picture cannot follow the theme, so it has dark text on white in place of the ink of report/theme.py.
  const { data, layout } = JSON.parse(figure.replaceAll("rgb(121, 128, 139)", "rgb(33, 33, 33)"));
  layout.paper_bgcolor = "#fff";
  const src = await Plotly.toImage({ data, layout }, { format: "svg", width: WIDTH, height: layout.height });
  return Object.assign(new Image(), { src, alt }).outerHTML;
}

// A panel may be shown in several cells. Only the first of its `views` writes.
const widget = (views) => ({
  async render({ el, model }) {
    const pictures = new Map(); // by the figure's JSON
    let output;
    let isGone = false;
    let writing = Promise.resolve();

    async function write() {
      const kept = model.get("kept");
      if (!kept || !output || views[0] !== follow) return;
      for (const run of kept.runs) {
        while (run.figure && !globalThis.workbenchPlotlyJs) await pause();
        if (run.figure && !pictures.has(run.figure)) pictures.set(run.figure, await pictureOf(run));
      }
      const html = (run) => `<div class="wb-kept-run">${run.before}${pictures.get(run.figure) ?? ""}${run.after}</div>`;
      const data = { format: kept.format, runs: kept.runs.map((run) => run.json) };
      if (!isGone) output.write(data, kept.head + kept.runs.map(html).join("\n"));
    }
    const follow = () => (writing = writing.then(write).catch((error) => console.error(error)));

    (async () => {
      while (!el.isConnected && !isGone) await pause();
      if (isGone) return;
      views.push(follow);
      output = globalThis.workbenchOutputOf?.(el);
      model.send({ can_keep: Boolean(output), earlier: output?.read() ?? null });
      follow();
    })();
    model.on("change:kept", follow);
    return () => {
      isGone = true;
      model.off("change:kept", follow);
      views = views.filter((view) => view !== follow);
      views[0]?.();
    };
  },
});

export default () => widget([]);
