// Reads the report, leads with its verdict, and ties the parts of the page together.

/** Thresholds this wide, as after the weights have drifted apart, would let a doubling pass. */
const NOISY = 0.5;

const data = JSON.parse($("#data").textContent);
const heatMap = new HeatMap($("#heat"));
const digits = new Digits($("#digits"));
const modules = new Modules((tensor) => plot.choose(tensor.state === "skipped" ? null : tensor));
const plot = new Plot($("#plot"), (tensor) => {
  plot.choose(tensor);
  modules.choose(tensor.module, tensor);
});

/** Undoes the packing of report/src/html.cpp. */
function tensorsOf({ strings, compared, skipped }) {
  const named = ([step, module, rest]) => {
    const name = strings[module] + strings[rest];
    return { step, module: strings[module], name, lowerName: name.toLowerCase() };
  };
  const three = ([error, gain, row]) => ({ error: Number(error), gain: Number(gain), row: Number(row) });
  return {
    compared: compared.map((row, index) => Object.assign(named(row), {
      index,
      phase: strings[row[3]],
      layout: strings[row[4]],
      state: !row[5] ? "diverged" : Math.min(row[9], row[10]) >= NOISY ? "noisy" : "match",
      measured: three(row.slice(6)),
      limits: three(row.slice(9)),
    })),
    skipped: skipped.map((row) => Object.assign(named(row), { state: "skipped", reason: strings[row[3]] })),
  };
}

function mark(nav, index) {
  [...nav.children].forEach((child, i) => child.setAttribute("aria-current", i === index));
}

/** The verdict, and either a finding or what there is to say without one. */
function showAccount(candidate, finding) {
  const verdict = finding?.waived ? "waived" : candidate.verdict;
  const word = finding?.waived ? "waived" : candidate.outcome;
  const parts = [element("span", "badge", word.toUpperCase()), element("h1", "", (finding ?? candidate).headline)];
  if (finding) {
    parts.push(
      element("p", "cause", `${finding.waived ? "Reason" : "Cause"}: ${finding.explanation}`),
      element("ul", "", ...finding.lines.map((line) => element("li", "", line))));
    if (finding.help) parts.push(element("p", "next", `Next: ${finding.help}`));
  } else if (candidate.verdict === "incomparable") {
    if (candidate.evidence.length > 0) parts.push(element("pre", "", candidate.evidence.join("\n")));
    if (candidate.help) parts.push(element("p", "cause", `Next: ${candidate.help}`));
  }
  const remarks = [...candidate.coverage, ...candidate.notes.map((note) => `Note: ${note}`)];
  if (candidate.isolated) remarks.push("Each module ran on the reference's tensors, so errors did not travel.");
  parts.push(...remarks.map((line) => element("p", "quiet", line)));
  if (candidate.command) parts.push(element("p", "quiet command", candidate.command));
  $("#lead").className = `card ${verdict}`;
  $("#account").replaceChildren(...parts);
  heatMap.show(finding);
}

function showCandidate(index) {
  const candidate = data.candidates[index];
  const { compared, skipped } = tensorsOf(candidate);
  mark($("#candidates"), index);
  $("#plot").hidden = compared.length === 0;
  $("#modules").hidden = compared.length + skipped.length === 0;
  plot.show(compared);
  digits.show(candidate.digits);
  modules.show([...compared, ...skipped]);

  // Waived findings must not hide that the verdict is a match, or that there is none.
  const choices = candidate.verdict === "diverged" ? candidate.findings : [null, ...candidate.findings];
  const choose = (choice) => {
    const finding = choices[choice];
    const tensor = compared.find(({ name, step }) => name === finding?.tensor && step === finding.step);
    mark($("#findings"), choice);
    showAccount(candidate, finding);
    plot.choose(tensor, finding?.statistic || "error");
    modules.choose(finding?.module ?? "", tensor);
  };
  $("#findings").hidden = choices.length < 2;
  $("#findings").replaceChildren(...choices.map((finding, i) => {
    const [kind, word] = !finding ? [candidate.verdict, candidate.outcome] :
      finding.waived ? ["waived", "waived"] : ["diverged", finding.cause];
    return button(kind, () => choose(i), element("span", "word", word), (finding ?? candidate).headline);
  }));
  choose(0);
}

function redraw() {
  plot.draw();
  heatMap.draw();
  digits.draw();
}

function start() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const setTheme = (dark) => (root.dataset.theme = dark ? "dark" : "light");
  setTheme(system.matches);
  $("main").hidden = false;
  $("#summary").textContent = data.summary;
  $("#candidates").hidden = !data.summary;
  $("#candidates").append(...data.candidates.map(({ name, verdict, outcome, brief }, i) => Object.assign(
    button(verdict, () => showCandidate(i), element("span", "word", outcome), name), { title: brief })));
  const first = (verdict) => data.candidates.findIndex((candidate) => candidate.verdict === verdict);
  showCandidate([first("diverged"), first("incomparable"), 0].find((index) => index >= 0));

  const changeTheme = (dark) => {
    setTheme(dark);
    redraw();
  };
  system.onchange = () => changeTheme(system.matches);
  $("#theme").onclick = () => changeTheme(root.dataset.theme !== "dark");
  addEventListener("resize", redraw);
}

start();
