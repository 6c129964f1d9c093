// Jupyter drops its connection on a message over 10 MB, so files go in pieces, each after the last was taken.

const PIECE = 4_000_000;

function render({ model, el }) {
  const chooser = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = Object.assign(document.createElement("button"), { type: "button" });
  button.className = "jupyter-button widget-button";
  el.append(button, chooser);

  let taken = () => {};
  let busy = false;
  const send = (message, ...buffers) =>
    new Promise((resolve) => {
      taken = resolve;
      model.send(message, undefined, buffers);
    });

  function follow() {
    button.textContent = model.get("label");
    chooser.accept = model.get("accept");
    chooser.multiple = model.get("multiple");
  }

  async function upload(files) {
    if (busy || !files.length) return;
    busy = true;
    const total = files.reduce((sum, file) => sum + file.size, 1);
    let sent = 0;
    let name;
    try {
      await send({ step: "begin" });
      for (const file of files) {
        name = file.name;
        for (let start = 0; start === 0 || start < file.size; start += PIECE) {
          button.textContent = `Uploading ${Math.round((100 * sent) / total)}%`;
          const piece = await file.slice(start, start + PIECE).arrayBuffer();
          sent += piece.byteLength;
          await send({ step: "piece", name, start }, piece);
        }
      }
      await send({ step: "end" });
    } catch {
      await send({ step: "end", unread: name });
    } finally {
      busy = false;
      chooser.value = ""; // so that the same file can be chosen again, once it is mended
      follow();
    }
  }

  button.onclick = () => chooser.click();
  chooser.onchange = () => upload([...chooser.files]);
  model.on("msg:custom", () => taken());
  for (const trait of ["label", "accept", "multiple"]) model.on(`change:${trait}`, follow);
  follow();
}

export default { render };
