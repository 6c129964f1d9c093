// A combobox after the WAI-ARIA pattern. Whatever comes from the Hub or the user is set as text, never as markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function render({ model, el }) {
  const id = `wb-model-${Math.random().toString(36).slice(2)}`;
  const placeholder = "Search the Hub, or give a folder";
  const input = element("input", { id, type: "text", placeholder, autocomplete: "off", spellcheck: false });
  const list = element("ul", { id: `${id}-list` });
  const note = element("p");
  const popup = element("div", { className: "wb-popup", hidden: true }, list, note);
  el.append(element("label", { className: "widget-label", htmlFor: id }, model.get("label")), input, popup);
  input.setAttribute("role", "combobox");
  input.setAttribute("aria-autocomplete", "list");
  input.setAttribute("aria-controls", list.id);
  list.setAttribute("role", "listbox");
  list.setAttribute("aria-label", "Matches");
  note.setAttribute("role", "status");

  let active = null; // the name under the arrow keys, which stays there when a later answer reorders the list
  const names = () => [...list.children].map((option) => option.dataset.name);

  function activate(name) {
    active = names().includes(name) ? name : null;
    input.removeAttribute("aria-activedescendant");
    for (const option of list.children) {
      option.setAttribute("aria-selected", option.dataset.name === active);
      if (option.dataset.name !== active) continue;
      input.setAttribute("aria-activedescendant", option.id);
      option.scrollIntoView({ block: "nearest" });
    }
  }

  function open(visible) {
    popup.hidden = !visible;
    input.setAttribute("aria-expanded", visible);
    activate(null);
  }

  function ask() {
    if (popup.hidden) {
      list.replaceChildren();
      note.textContent = "Searching…";
    }
    open(true);
    model.send({ typed: input.value });
  }

  function commit(name) {
    input.value = name.trim();
    open(false);
    model.set("value", input.value);
    model.save_changes();
  }

  function answer({ query, matches, message }) {
    if (query !== input.value) return;
    const options = matches.map(({ name, about, cached }, index) => {
      const facts = [about, cached && "✓ cached"].filter(Boolean).join(" · ");
      const option = element("li", { id: `${id}-${index}` }, element("b", {}, name), element("span", {}, facts));
      option.setAttribute("role", "option");
      option.dataset.name = name;
      option.onclick = () => commit(name);
      return option;
    });
    list.replaceChildren(...options);
    note.textContent = message;
    activate(active);
  }

  input.oninput = ask;
  input.onblur = () => commit(input.value);
  popup.onmousedown = (event) => event.preventDefault(); // the input keeps the focus
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || event.shiftKey || event.ctrlKey || event.metaKey) return;
    if (step && popup.hidden) ask();
    else if (step) {
      const ring = [null, ...names()];
      activate(ring.at((ring.indexOf(active) + step) % ring.length));
    } else if (event.key === "Enter") {
      const same = (active ?? input.value.trim()) === model.get("value");
      commit(active ?? input.value);
      if (same) model.send({ again: true });
    } else if (event.key === "Escape" && !popup.hidden) open(false);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };

  const follow = () => (input.value = model.get("value"));
  model.on("change:value", follow);
  model.on("msg:custom", answer);
  follow();
  open(false);
}

export default { render };
