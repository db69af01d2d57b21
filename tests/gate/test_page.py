"""The HTML report in headless Chromium. With TTRACE_SCREENSHOTS=FOLDER, each test leaves one."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from gating import HOSTILE, SHOWN, TINY
from harness import ttrace
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)

# The pixels of a canvas that have the colour of a CSS variable.
PIXELS = """(canvas, name) => {
  const { width, height } = canvas;
  const copy = new OffscreenCanvas(width, height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, width, height);
  const wanted = color(name).match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
  const found = [];
  for (let i = 0; i < data.length; i += 4) {
    if (wanted.every((part, c) => data[i + c] === part)) found.push([i / 4 % width, Math.floor(i / 4 / width)]);
  }
  return found;
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "install scripts/packages-test.txt, as `make test` does"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, request):
    """An offline page that fails the test if it logs, throws, alerts or loads a second file."""
    page = browser.new_page(viewport={"width": 1280, "height": 1400}, offline=True)
    page.set_default_timeout(120_000)
    events, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: events.append(happening))
    page.on("request", lambda sent: requests.append(sent.url))
    yield page
    if folder := os.environ.get("TTRACE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, request.node.name + ".png"), full_page=True)
    assert events == []
    assert requests == [page.url]
    page.close()


@pytest.fixture
def show(lab, page, tmp_path):
    def compare(flags, common=""):
        traces = [lab.reference(TINY, common, calibrate=False)]
        traces.append(lab.reference(TINY, f"{common} {flags}", 2, calibrate=False))
        result = lab.compare(*traces, "--html", tmp_path / "r.html")
        page.goto((tmp_path / "r.html").as_uri())
        return result

    return compare


def pixels(page, section, name):
    return page.locator(f"{section} canvas").evaluate(PIXELS, name)


def test_search_and_select_a_finding(show, page):
    first, second = show("--bug gradients").report["findings"]
    expect(page.locator("#account .badge")).to_have_text("DIVERGED")
    expect(page.locator("h1")).to_have_text("step 0, gradients: first.weight")
    expect(page.locator("#account .cause")).to_have_text(f"Cause: {first['explanation']}")

    page.get_by_role("searchbox").fill("SHARD output")
    expect(page.locator("#tree .name")).to_have_text(["the whole model", "shard"])
    names = page.locator("#tensors td:nth-child(2)")
    expect(names).to_have_text(["shard:output", "shard:output_grad"] * 2)
    page.get_by_role("searchbox").fill("no such module")
    expect(page.locator("#count")).to_have_text("0 tensors")

    page.locator("#findings button", has_text=second["cause"]).click()
    expect(page.locator("h1")).to_have_text("step 0, gradients: last.weight")
    expect(page.locator("#tree [aria-current=true] .name")).to_have_text("last")
    for part in ("#tensors [aria-current=true]", "#plot .readout", "#heat figcaption"):
        expect(page.locator(part)).to_contain_text(second["tensor"])

    page.get_by_label("only those that differ").check()
    expect(names).to_have_text(["first.weight:gradient", "last.weight:gradient"] * 2)


def test_the_plot_has_each_tensor_where_it_belongs(show, page):
    show("--bug gradients")
    wrong, right = pixels(page, "#plot", "diverged"), pixels(page, "#plot", "match")
    limits = [y for _, y in pixels(page, "#plot", "limit")]
    assert max(y for _, y in wrong) < min(limits) <= max(limits) < max(y for _, y in right)
    x, y = max(wrong)
    page.locator("#plot canvas").click(position={"x": x, "y": y})
    expect(page.locator("#plot .readout")).to_contain_text("step 1, gradients: last.weight")
    expect(page.locator("#scope")).to_have_text("last")


@pytest.mark.parametrize(("bug", "name"), [("spot", "hot"), ("nan", "non-finite")])
def test_the_heat_map_shows_the_wrong_element_and_the_shard_border(show, page, bug, name):
    """Element [2, 1, 5] of rank 1 is [2, 4, 5] of the whole [4, 6, 8]."""
    result = show(f"--bug {bug}")
    expect(page.locator("#heat .readout")).to_contain_text("Down: dim 1, then dim 0. Across: dim 2")
    x, y = sorted(pixels(page, "#heat", name))[20]
    page.locator("#heat canvas").hover(position={"x": x + 4, "y": y + 0.5})
    readout = page.locator("#heat .readout")
    expect(readout).to_have_text(re.compile(rf"row {4 * 4 + 2}, column 5: error .*, on rank 1"))
    if bug == "spot":  # All of the tensor's error lies in one of its elements.
        shown = float(re.search(r"error ([\d.]+)", readout.inner_text())[1])
        assert shown == pytest.approx(result.first["error"] * (4 * 6 * 8) ** 0.5, rel=0.02)
    border = [row for column, row in pixels(page, "#heat", "text") if column == x]
    for row, expected in ((min(border) - 3, "row 11.*rank 0"), (max(border) + 3, "row 12.*rank 1")):
        page.locator("#heat canvas").hover(position={"x": x, "y": row})
        expect(readout).to_have_text(re.compile(expected))


def test_light_and_dark(show, page):
    def brightness():
        rgb = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert pixels(page, "#plot", "match")  # The plot is drawn in the theme's own colours.
        return sum(map(int, re.findall(r"\d+", rgb))) / 3

    show("")
    expect(page.locator("#account .badge")).to_have_text("MATCH")
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert brightness() < 50
    page.get_by_role("button", name="Light / dark").click()
    assert brightness() > 200


def test_hostile_names_stay_text_in_the_page(show, page):
    show("--bug spot", f"--name {shlex.quote(HOSTILE)}")
    assert page.locator("h1").text_content() == f"step 0, forward: {SHOWN}"
    page.get_by_role("searchbox").fill("<script> GRÖßE")
    assert page.locator("#tree .name").all_text_contents() == ["the whole model", SHOWN]
    assert f"{SHOWN}:output" in page.locator("#tensors td").all_text_contents()
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_gate_opens_on_what_diverged(project, page):
    project.write("""
        reference: ONE
        candidates: {right: TWO, crash: echo '<img src=x>'; false, wrong: TWO --bug spot}
    """)
    project.check("--no-calibrate", "--no-narrow")
    page.goto((project.folder / "r.html").as_uri())
    expect(page.locator("h1")).to_have_text("step 0, forward: act")
    page.get_by_role("button", name="crash").click()
    expect(page.locator("#account pre")).to_contain_text("| <img src=x>")
    expect(page.locator("#plot")).to_be_hidden()
    page.get_by_role("button", name="right").click()
    expect(page.locator("#account .badge")).to_have_text("MATCH")
    assert pixels(page, "#plot", "match")


def test_an_audit_plots_lost_digits_by_depth(lab, script, page, tmp_path):
    job = script("""
        def cancel(module, inputs, x):
            return (x + 1e4) - x.new_tensor(1e4)

        def add_up(module, inputs, x):
            return x + sum(torch.rand(4096).bfloat16()).float() / 2048

        layers[0].register_forward_hook(add_up)
        model.head.register_forward_hook(cancel)
        with ttrace.trace(model, optimizer):
            train_step()
    """)
    options = ("--exact", "--steps", "0:1", "--html", tmp_path / "r.html")
    lab.audit(lab.command(job), *options)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("#digits .readout")).to_contain_text("in layers.0 is off by")
    [x, y], [other_x, other_y] = (max(pixels(page, "#digits", c)) for c in ("diverged", "limit"))
    assert x < other_x and y < other_y
    page.locator("#digits canvas").hover(position={"x": other_x, "y": other_y})
    expect(page.locator("#digits .readout")).to_contain_text("in head is off by")


def test_fifty_thousand_tensors(lab, script, page, tmp_path):
    trace = lab.record(
        script("""
            class Many(nn.Module):
                def forward(self, x):
                    return x.unbind()

            class Model(nn.ModuleList):
                def forward(self, x):
                    return [[part(x) for part in layer] for layer in self]

            model = Model(nn.ModuleList(Many() for _ in range(50)) for _ in range(26))
            with ttrace.trace(model):
                model(torch.randn(19, 2))
        """)
    )
    result = ttrace("compare", trace, trace, "--html", tmp_path / "r.html")
    total = re.match(r"MATCH  (5\d,\d{3}) tensors", result.text)[1]
    assert (tmp_path / "r.html").stat().st_size < 5e6
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("#count")).to_have_text(f"{total} tensors")
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#tensors tbody tr")).to_have_count(400)
    page.get_by_role("searchbox").fill("25.37:")
    expect(page.locator("#count")).to_have_text("20 tensors")
    plot = page.locator("#plot canvas")
    plot.drag_to(plot, source_position={"x": 300, "y": 99}, target_position={"x": 320, "y": 99})
    page.get_by_role("button", name="Show all").click()
    expect(page.get_by_role("button", name="Show all")).to_be_disabled()
