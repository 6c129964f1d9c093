// A prebuilt JupyterLab extension, written out by hand so that it needs no bundler and no Node.
// It adds a launcher card for each notebook that the wheel installs beside this file, opens the panel, and keeps the
// panel's runs in its notebook.
(() => {
  const NAME = "workbench-launcher";
  const COMMAND = "workbench:open";
  const CATEGORY = "Optimization workbench";
  const NOTEBOOKS = new URL("notebooks/", document.currentScript.src);
  const PANEL = "workbench.ipynb";
  const OPENING_CELL = "import workbench as wb\n\npanel = wb.Workbench()\npanel";
  const RUNS = "application/vnd.workbench.runs+json";
  const DISCONNECTED = "jupyter-widgets-disconnected";
  const WIDGET = "application/vnd.jupyter.widget-view+json";

  // Each drawing is the strokes of a 24 × 24 icon.
  const CARDS = {
    [PANEL]: {
      label: "Workbench",
      caption: "Optimize a model, and check its answers and its speed",
      drawing: "M4 18a9 9 0 1 1 16 0M12 14l4.5-5.5M11 14h2",
    },
    "lesson-1-padding.ipynb": {
      label: "1. Padding",
      caption: "What does padding cost?",
      drawing: "M3 5h18M3 10h6m4 0h0m4 0h0m4 0h0M3 15h10m4 0h0m4 0h0M3 20h2m4 0h0m4 0h0m4 0h0m4 0h0",
    },
    "lesson-2-bettertransformer.ipynb": {
      label: "2. Better Transformer",
      caption: "What does BetterTransformer change?",
      drawing: "M13 3 5 14h6l-1 7 9-11h-6z",
    },
    "lesson-3-beam-search.ipynb": {
      label: "3. Beam search",
      caption: "Can one ONNX file hold a whole beam search?",
      drawing: "M3 12h3l6-5h3l6-4m-6 4 6 3M6 12l6 5h3l6-3m-6 3 6 4",
    },
    "lesson-4-jagged-softmax.ipynb": {
      label: "4. Jagged softmax",
      caption: "How does a loop become a kernel?",
      drawing: "M4 20v-7m4 7V5m4 15v-3m4 3V9m4 11v-6",
    },
    "lesson-5-tensorizer.ipynb": {
      label: "5. XLM tensorizer",
      caption: "How does text become XLM's four tensors?",
      drawing: "M6 4H3v16h3M18 4h3v16h-3M8 16l4-9 4 9m-6.5-3h5",
    },
    "lesson-6-benchmarks.ipynb": {
      label: "6. Benchmarks",
      caption: "How do benchmarks mislead?",
      drawing: "M12 6a7.5 7.5 0 1 0 .01 0M12 10v4l3 1M10 2.5h4",
    },
    "lesson-7-int8.ipynb": {
      label: "7. int8",
      caption: "What does int8 cost, and how can you tell?",
      drawing: "M3 20h4.5v-5H12v-5h4.5V5H21",
    },
    "lesson-8-shipping.ipynb": {
      label: "8. Shipping",
      caption: "How do you ship a model, and on how many cores?",
      drawing: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
    },
  };

  // A chart in a cell takes the theme's text colour wherever it uses the ink of workbench/report/theme.py.
  // The notebook's copy of the runs shows only while there is no live panel, and hides the error of a missing one.
  // In an untrusted notebook it loses its own style, and the last rules stand in for that.
  const STYLE = `
    .jp-OutputArea .main-svg [style*="fill: rgb(121, 128, 139)"] { fill: var(--jp-ui-font-color1) !important; }
    .jp-OutputArea .main-svg [style*="stroke: rgb(121, 128, 139)"] { stroke: var(--jp-ui-font-color1) !important; }
    .jp-Notebook .wb-panel .wb-gone .wb-reopen { display: inline-block; }
    .jp-OutputArea:has(.wb-panel:not(.${DISCONNECTED})) > .jp-OutputArea-child:has(.wb-kept),
    .jp-OutputArea:has(.wb-kept-run) > .jp-OutputArea-child:has(> .jp-OutputArea-output.lm-Panel):not(:has(.lm-Panel > *)),
    .jp-OutputArea-child:has(.wb-kept:empty) { display: none; }
    :where(.wb-kept .wb-part) { margin-top: 26px; padding-top: 14px; border-top: 2px solid var(--jp-border-color2); }
    :where(.wb-kept .wb-verdict) { padding: 10px 14px; border-left: 4px solid var(--jp-brand-color1); }
    :where(.wb-kept .wb-verdict.wb-good) { border-color: #009e73; }
    :where(.wb-kept .wb-verdict.wb-bad) { border-color: var(--jp-error-color1); background: #d32f2f1c; }
    :where(.wb-kept .wb-headline) { font-size: 18px; }`;

  /** The output of a cell that holds its panel's runs: as data under `RUNS`, and as HTML that needs no kernel. */
  function keptIn({ model: { outputs } }) {
    const place = () => outputs.toJSON().findIndex((output) => output.data?.[RUNS]);
    const bundle = () => (place() < 0 ? undefined : outputs.get(place()).toJSON().data);
    const put = (data, html) => {
      const output = { output_type: "display_data", metadata: {}, data: { [RUNS]: data, "text/html": html } };
      if (place() < 0) outputs.add(output);
      else if (bundle()["text/html"] !== html) outputs.set(place(), output);
    };
    const write = (data, html) => {
      const classes = "wb-report wb-kept mathjax_ignore tex2jax_ignore";
      if (data.runs.length || bundle()) put(data, `<div class="${classes}">${data.runs.length ? html : ""}</div>`);
    };
    return { bundle, put, write, read: () => bundle()?.[RUNS] };
  }

  /** Running a cell clears its outputs. Call this just before, and its runs come back, for the new panel to take. */
  function holdRuns(cell) {
    const bundle = cell.outputArea && keptIn(cell).bundle();
    if (!bundle) return;
    let html = String([bundle["text/html"] ?? ""].flat().join(""));
    // A cell that has run is trusted, and somebody else's HTML must not become so with it.
    if (!cell.model.trusted) html = cell.outputArea.rendermime.sanitizer.sanitize(html);
    setTimeout(() => keptIn(cell).bundle() || keptIn(cell).put(bundle[RUNS], html));
  }

  /** Copy a notebook into the folder, unless a file of that name is there. */
  async function place(contents, file, folder) {
    const path = contents.resolvePath(folder, file);
    try {
      await contents.get(path, { content: false });
    } catch (error) {
      if (error.response?.status !== 404) throw error;
      const response = await fetch(new URL(file, NOTEBOOKS), { cache: "no-store" });
      if (!response.ok) throw new Error(`Cannot read the installed ${file}: the server answered ${response.status}.`);
      await contents.save(path, { type: "notebook", format: "json", content: await response.json() });
    }
    return path;
  }

  /** The cell that opens the panel, if it is there unedited, and whether its kernel has a panel already. */
  async function findPanel(notebook) {
    await Promise.all([notebook.context.ready, notebook.sessionContext.ready]);
    const cell = notebook.content.widgets.find((cell) => cell.model.sharedModel.getSource() === OPENING_CELL);
    const kernel = notebook.sessionContext.session?.kernel;
    if (!cell || !kernel) return {};
    const request = { code: "", silent: true, user_expressions: { panel: "panel" } };
    const reply = await kernel.requestExecute(request).done;
    return { cell, kernel, hasPanel: reply.content.user_expressions?.panel.status === "ok" };
  }

  function oncePerNotebook(action) {
    const done = new WeakSet();
    return (notebook, ...rest) => done.has(notebook) || (done.add(notebook), action(notebook, ...rest));
  }

  /** Run the opening cell in a kernel that has no panel. No other cell is ever run. */
  const openPanel = oncePerNotebook(async (notebook, app) => {
    const { cell, hasPanel } = await findPanel(notebook);
    if (!cell || hasPanel || app.shell.currentWidget !== notebook) return;
    notebook.content.activeCellIndex = notebook.content.widgets.indexOf(cell);
    await app.commands.execute("notebook:run-cell");
  });

  /**
   * After a reload of the page the kernel still has its panel, and perhaps a run. JupyterLab does not show it if the
   * saved output is missing or an earlier kernel's, or if the widgets arrive just as its two-second wait for them ends.
   */
  const restorePanel = oncePerNotebook(async (notebook) => {
    const { cell, kernel, hasPanel } = await findPanel(notebook);
    if (!hasPanel) return;
    const area = cell.outputArea;
    const show = () => {
      holdRuns(cell);
      area.future = kernel.requestExecute({ code: "display(panel)", store_history: false }, false);
      cell.model.trusted = true; // as after any run of the cell, whose saved outputs are now gone
    };
    const look = () => {
      const isShown = area.node.querySelector(".wb-panel");
      const isLost = !isShown && area.node.textContent.includes("model not found");
      if (isShown || isLost) observer.disconnect();
      if (isLost) show();
    };
    const observer = new MutationObserver(look);
    observer.observe(area.node, { childList: true, subtree: true });
    if (area.model.toJSON().some((output) => output.data?.[WIDGET])) look();
    else show();
  });

  /** ipywidgets marks a widget as disconnected when its kernel restarts, but not when that is shut down or changed. */
  const markEndedPanels = oncePerNotebook(({ sessionContext, node }) =>
    sessionContext.kernelChanged.connect((_, { oldValue }) => {
      if (oldValue) for (const panel of node.querySelectorAll(".wb-panel")) panel.classList.add(DISCONNECTED);
    }),
  );

  /** A panel whose kernel is gone shows a button, which runs its cell again. */
  function reopenOnClick(app, { target }) {
    const notebook = app.shell.currentWidget?.content;
    if (!target.matches?.(".wb-reopen") || !notebook?.widgets) return;
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.findIndex((cell) => cell.node.contains(target));
    app.commands.execute("notebook:run-cell");
  }

  function watchNotebooks(app, NotebookActions) {
    NotebookActions.executionScheduled.connect((_, { cell }) => holdRuns(cell));
    // workbench/ui/notebook_copy.js asks for the output of the cell that it is in.
    globalThis.workbenchOutputOf = (element) => {
      const cells = [...app.shell.widgets("main")].flatMap((widget) => widget.content?.widgets ?? []);
      const cell = cells.find((cell) => cell.outputArea?.node.contains(element));
      return cell && keptIn(cell);
    };
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    document.addEventListener("click", (event) => reopenOnClick(app, event));
    // `workbench lab` names a notebook whose panel opens without a click on its card.
    const path = JSON.parse(document.getElementById("jupyter-config-data").textContent).workbenchNotebook;
    const look = () => {
      const widget = app.shell.currentWidget;
      if (!widget?.sessionContext || !widget.context || !widget.content?.widgets) return;
      restorePanel(widget);
      markEndedPanels(widget);
      if (widget.context.path === path) openPanel(widget, app);
    };
    app.restored.then(() => {
      app.shell.currentChanged?.connect(look);
      look();
    });
  }

  function addCards(app, launcher, LabIcon) {
    const icons = {};
    Object.entries(CARDS).forEach(([file, { drawing }], rank) => {
      const stroke = `stroke="${file === PANEL ? "#009e73" : "#2b8cc4"}" stroke-width="2"`;
      const path = `<path d="${drawing}" fill="none" ${stroke} stroke-linecap="round" stroke-linejoin="round"/>`;
      const svgstr = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24">${path}</svg>`;
      icons[file] = new LabIcon({ name: `${NAME}:${file}`, svgstr });
      launcher.add({ command: COMMAND, args: { file }, category: CATEGORY, categoryRank: 10, rank });
    });
    app.commands.addCommand(COMMAND, {
      label: ({ file }) => CARDS[file]?.label ?? "Open a notebook of the workbench",
      caption: ({ file }) => CARDS[file]?.caption ?? "",
      icon: ({ file }) => icons[file],
      execute: async ({ file, cwd = "" }) => {
        const path = await place(app.serviceManager.contents, file, cwd);
        const notebook = await app.commands.execute("docmanager:open", { path, factory: "Notebook" });
        if (file === PANEL) openPanel(notebook, app);
        return notebook; // it takes the launcher's place
      },
    });
  }

  let scope; // JupyterLab's own packages, by name and then by version
  const shared = async (name) => (await Object.values(scope[name])[0].get())();

  async function load() {
    const { NotebookActions } = await shared("@jupyterlab/notebook");
    const plugins = [{ id: `${NAME}:panel`, autoStart: true, activate: (app) => watchNotebooks(app, NotebookActions) }];
    if (scope["@jupyterlab/launcher"]) {
      const { ILauncher } = await shared("@jupyterlab/launcher");
      const { LabIcon } = await shared("@jupyterlab/ui-components");
      const activate = (app, launcher) => launcher && addCards(app, launcher, LabIcon);
      plugins.push({ id: `${NAME}:cards`, autoStart: true, optional: [ILauncher], activate });
    }
    return () => ({ __esModule: true, default: plugins });
  }

  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB[NAME] = { init: async (given) => void (scope = given), get: load };
})();
