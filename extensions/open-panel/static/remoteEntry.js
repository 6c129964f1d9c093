// A prebuilt JupyterLab extension, written out by hand: it imports nothing, so it needs no bundler and no Node.
// It acts only under `workbench lab`, only on the notebook that this names, and runs only the cell below, unedited.
(() => {
  const NAME = "workbench-open-panel";
  const OPENING_CELL = "import workbench as wb\n\npanel = wb.Workbench()\npanel";

  async function openPanel(app, notebook) {
    await Promise.all([notebook.context.ready, notebook.sessionContext.ready]);
    const index = notebook.content.widgets.findIndex((cell) => cell.model.sharedModel.getSource() === OPENING_CELL);
    const kernel = notebook.sessionContext.session?.kernel;
    if (index < 0 || !kernel) return;

    // After a reload of the page the kernel still has its panel, and perhaps a run.
    const request = { code: "", silent: true, user_expressions: { panel: "panel" } };
    const reply = await kernel.requestExecute(request).done;
    const hasPanel = reply.content.user_expressions?.panel.status === "ok";
    const isShown = notebook.content.widgets[index].model.outputs.length > 0;
    if ((hasPanel && isShown) || app.shell.currentWidget !== notebook) return;
    notebook.content.activeCellIndex = index;
    await app.commands.execute("notebook:run-cell");
  }

  function activate(app) {
    const path = JSON.parse(document.getElementById("jupyter-config-data").textContent).workbenchNotebook;
    const seen = new WeakSet();
    const look = () => {
      const widget = app.shell.currentWidget;
      if (path && widget?.context?.path === path && widget.content?.widgets && !seen.has(widget)) {
        seen.add(widget);
        openPanel(app, widget);
      }
    };
    app.restored.then(() => {
      app.shell.currentChanged?.connect(look);
      look();
    });
  }

  const plugin = { id: `${NAME}:plugin`, autoStart: true, activate };
  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB[NAME] = {
    init: async () => {},
    get: async () => () => ({ __esModule: true, default: plugin }),
  };
})();
