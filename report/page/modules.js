// The module tree, its search, and the table of the chosen module's tensors.
// Only what is unfolded exists as elements, and the table grows a page at a time.

class Modules {
  static PAGE = 200;
  static MAX_UNFOLDED = 300;
  static WORDS = { match: "matches", diverged: "differs", noisy: "too noisy to judge", skipped: "not compared" };

  constructor(onPick) {
    this.onPick = onPick;
    $("#search").oninput = $("#differing").onchange = () => {
      this.scope = "";
      this.filter();
      this.draw();
    };
    $("#more").onclick = () => this.listMore();
  }

  show(tensors) {
    Object.assign(this, { tensors, scope: "", chosen: null });
    this.clearFilters();
    this.draw();
  }

  /** Unfolds the way to a module and lists its tensors, with one of them marked. */
  choose(module, tensor) {
    if (!this.nodes.has(module) || (tensor && !this.found.includes(tensor))) this.clearFilters();
    this.scope = this.nodes.has(module) ? module : "";
    this.chosen = tensor;
    for (let node = this.nodes.get(this.scope); node; node = node.parent) node.unfolded = true;
    this.draw();
    for (const box of [$("#tree"), $(".scrolls")]) {
      const marked = box.querySelector("[aria-current=true]");
      box.scrollTop = marked ? marked.offsetTop - box.clientHeight / 3 : 0;
    }
  }

  clearFilters() {
    $("#search").value = "";
    $("#differing").checked = false;
    this.filter();
  }

  /** Builds the tree of the tensors whose names hold every word of the search. */
  filter() {
    const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const differing = $("#differing").checked;
    this.found = this.tensors.filter((tensor) =>
      (!differing || tensor.state === "diverged") && words.every((word) => tensor.lowerName.includes(word)));
    this.nodes = new Map();
    this.node("").unfolded = true;
    for (const tensor of this.found) {
      for (let node = this.node(tensor.module); node; node = node.parent) ++node[tensor.state];
    }
    if (words.length === 0 && !differing) return;
    for (const node of [...this.nodes.values()].slice(0, Modules.MAX_UNFOLDED)) node.unfolded = true;
  }

  node(name) {
    if (!this.nodes.has(name)) {
      const dot = name.lastIndexOf(".");
      const parent = name === "" ? null : this.node(name.slice(0, Math.max(dot, 0)));
      const label = name === "" ? "the whole model" : name.slice(dot + 1);
      this.nodes.set(name, { name, label, parent, children: [], match: 0, diverged: 0, noisy: 0, skipped: 0 });
      parent?.children.push(this.nodes.get(name));
    }
    return this.nodes.get(name);
  }

  draw() {
    $("#tree").replaceChildren(this.item(this.node("")));
    const { scope } = this;
    this.listed = this.found.filter(({ module }) => !scope || module === scope || module.startsWith(`${scope}.`));
    $("#scope").textContent = scope || "The whole model";
    $("#count").textContent = `${whole(this.listed.length)} ${this.listed.length === 1 ? "tensor" : "tensors"}`;
    $("#tensors tbody").replaceChildren();
    $(".scrolls").scrollTop = 0;
    // A marked tensor far down comes first, since all the rows before it would be slow to lay out.
    const place = this.listed.indexOf(this.chosen);
    if (place >= Modules.PAGE) this.listed.unshift(...this.listed.splice(place, 1));
    this.listMore();
  }

  item(node) {
    const item = element("li");
    const fold = button("fold", () => {
      node.unfolded = !node.unfolded;
      const redrawn = this.item(node);
      item.replaceWith(redrawn);
      redrawn.querySelector(".fold").focus();
    }, node.children.length === 0 ? "" : node.unfolded ? "▾" : "▸");
    fold.disabled = node.children.length === 0;
    fold.setAttribute("aria-label", `Fold ${node.label}`);
    fold.setAttribute("aria-expanded", Boolean(node.unfolded));
    const name = button("name", () => {
      this.scope = node.name;
      node.unfolded = true;
      this.draw();
      $("#tree [aria-current=true] .name").focus();
    }, node.label);
    const row = element("div", "", fold, name);
    const all = whole(node.match + node.diverged + node.noisy + node.skipped);
    row.append(node.diverged > 0 ?
      element("span", "word diverged", `${whole(node.diverged)} of ${all} differ`) :
      element("span", "quiet", `${whole(node.match)} of ${all} match`));
    row.setAttribute("aria-current", node.name === this.scope);
    item.append(row);
    if (node.unfolded) item.append(element("ul", "", ...node.children.map((child) => this.item(child))));
    return item;
  }

  listMore() {
    const body = $("#tensors tbody");
    const from = body.rows.length;
    body.append(...this.listed.slice(from, from + Modules.PAGE).map((tensor) => this.row(tensor)));
    $("#more").hidden = body.rows.length === this.listed.length;
  }

  /** A tensor that differs shows the statistic that it fails by. */
  row(tensor) {
    const cells = [tensor.step, tensor.name, element("span", `word ${tensor.state}`, Modules.WORDS[tensor.state])];
    if (tensor.state === "skipped") {
      cells.push("", "", tensor.reason);
    } else {
      const fails = (key) => tensor.state === "diverged" && tensor.measured[key] > tensor.limits[key];
      const key = ["error", "gain", "row"].find(fails) ?? "error";
      const note = { error: "", gain: " (scale)", row: " (worst row)" }[key];
      cells.push(figure(tensor.measured[key]) + note, figure(tensor.limits[key]), tensor.layout);
    }
    const row = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
    row.setAttribute("aria-current", tensor === this.chosen);
    row.onclick = () => {
      this.chosen = tensor;
      for (const other of row.parentNode.rows) other.setAttribute("aria-current", other === row);
      this.onPick(tensor);
    };
    return row;
  }
}
