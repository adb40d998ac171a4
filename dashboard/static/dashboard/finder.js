// The search box that adds a chart of any metric.

export function startFinder(runs, choose) {
  const input = document.getElementById("find-metric");
  const list = document.getElementById("found");
  let [asked, timer, selected] = [0, 0, 0];
  const options = () => [...list.querySelectorAll("[role=option]")];

  function show(open) {
    list.hidden = !open;
    input.setAttribute("aria-expanded", open);
  }

  function select(place) {
    const all = options();
    if (!all.length) return;
    selected = (place + all.length) % all.length;
    all.forEach((option, at) => option.setAttribute("aria-selected", at === selected));
    input.setAttribute("aria-activedescendant", all[selected].id);
    all[selected].scrollIntoView({ block: "nearest" });
  }

  const element = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });

  async function search() {
    const turn = ++asked;
    const query = new URLSearchParams([["q", input.value], ...runs.map((run) => ["run", run])]);
    const found = await fetch(`/runs/metrics?${query}`, { headers: { Accept: "application/json" } }).then((reply) => reply.json()).catch(() => null);
    if (turn !== asked || !found || document.activeElement !== input) return;
    list.replaceChildren(...found.metrics.map(({ name, msg_type }, place) => {
      const option = Object.assign(element("li", name), { id: `found-${place}` });
      option.setAttribute("role", "option");
      option.dataset.metric = `${msg_type}:${name}`;
      if (msg_type !== "train_metrics") option.append(element("span", msg_type, "muted"));
      return option;
    }));
    const rest = found.count - found.metrics.length;
    if (rest || !found.count) list.append(element("li", rest ? `${rest.toLocaleString()} ${list.dataset.more}` : list.dataset.none, "muted"));
    show(true);
    select(0);
  }

  function take(option) {
    if (!option) return;
    asked++;
    input.value = "";
    show(false);
    choose(option.dataset.metric);
  }

  input.addEventListener("focus", search);
  input.addEventListener("blur", () => show(false));
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(search, 120);
  });
  input.addEventListener("keydown", (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) list.hidden ? search() : select(selected + move);
    else if (event.key === "Enter" && !event.isComposing) take(list.hidden ? null : options()[selected]);
    else if (event.key === "Escape") show(false);
    else return;
    event.preventDefault();
  });
  // Before the field loses its focus, which closes the list.
  list.addEventListener("mousedown", (event) => {
    event.preventDefault();
    take(event.target.closest("[role=option]"));
  });
}
