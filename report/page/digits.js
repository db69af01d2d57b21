// An audit's ops that lose digits: each one's error on a logarithmic axis, by its depth in the model.

class Digits {
  static MARGIN = { left: 46, right: 12, top: 12, bottom: 22 };

  constructor(section) {
    this.section = section;
    this.canvas = section.querySelector("canvas");
    this.readout = section.querySelector(".readout");
    this.canvas.onpointermove = this.canvas.onpointerdown = ({ offsetX, offsetY }) => {
      const distance = ({ x, y }) => Math.hypot(x - offsetX, y - offsetY);
      this.chosen = this.ops.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      this.draw();
    };
  }

  show({ ops, depth }) {
    Object.assign(this, { ops, depth: Math.max(depth, 1), chosen: ops[0] });
    this.section.hidden = ops.length === 0;
    this.draw();
  }

  draw() {
    if (this.section.hidden) return;
    const { pen, width, height } = surface(this.canvas);
    const { left, right, top, bottom } = Digits.MARGIN;
    const high = Math.ceil(Math.log10(this.ops[0].error));
    const low = Math.min(high - 1, Math.floor(Math.log10(this.ops.at(-1).error)));
    const y = (power) => top + ((high - power) / (high - low)) * (height - top - bottom);
    for (let power = low; power <= high; power += Math.ceil((high - low) / 6)) {
      pen.fillStyle = color("line");
      pen.fillRect(left, y(power), width - left - right, 1);
      write(pen, `1e${power}`, left - 6, y(power), "right");
    }
    write(pen, "first module", left, height - 8, "left");
    write(pen, "last module, loss and optimizer", width - right, height - 8, "right");
    for (const op of this.ops) {
      op.x = left + (op.depth / this.depth) * (width - left - right);
      op.y = y(Math.log10(op.error));
      pen.fillStyle = color(op === this.chosen ? "diverged" : "limit");
      pen.beginPath();
      pen.arc(op.x, op.y, op === this.chosen ? 5 : 3, 0, 2 * Math.PI);
      pen.fill();
    }
    const { op, module, line, dtype, error } = this.chosen;
    this.readout.textContent = `${op} in ${module || "the model or around it"} is off by ${figure(error)} ` +
      `in ${dtype}, ${line ? `at ${line}` : "in the backward pass"}`;
  }
}
