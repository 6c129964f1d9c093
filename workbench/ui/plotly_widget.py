"""plotly's widget, with its 5 MB script sent and parsed once for all charts.

As plotly ships it, every figure carries the script. A few figures then make a page too slow to reload, and one that
takes over two seconds to start is given up by anywidget, and never updates.
"""

import anywidget
import plotly.graph_objects as go
import traitlets


class SharedScript(anywidget.AnyWidget):
    source = traitlets.Unicode().tag(sync=True)
    _esm = """
    export default {
      initialize({ model }) {
        const file = () => new Blob([model.get("source")], { type: "text/javascript" });
        globalThis.workbenchPlotly ??= import(URL.createObjectURL(file()));
      },
    };
    """
    _one: "SharedScript | None" = None

    @classmethod
    def get(cls) -> "SharedScript":
        if cls._one is None or cls._one.comm is None:  # the second, if all widgets were closed
            cls._one = cls(source=str(go.FigureWidget._esm))
        return cls._one


class LightFigure(go.FigureWidget):
    _esm = """
    export default {
      async render(context) {
        while (!globalThis.workbenchPlotly) await new Promise((wake) => setTimeout(wake, 50));
        const exported = (await globalThis.workbenchPlotly).default;
        const plotly = typeof exported === "function" ? await exported() : exported;
        await plotly.initialize?.(context);
        const remove = await plotly.render(context);
        // plotly 6.0 follows only the window's size, so a figure that is drawn before it has a width stays at 700 px.
        const observer = new ResizeObserver(() => {
          const width = context.el.clientWidth;
          if (width && width !== context.el._fullLayout?.width) window.dispatchEvent(new Event("resize"));
        });
        observer.observe(context.el);
        return () => (observer.disconnect(), remove?.());
      },
    };
    """
