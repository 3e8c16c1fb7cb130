"""The real command, and what it writes."""

import json
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import quickjs

from made_up_runs import rising, run_compare, write_group, write_run

HOSTILE = "</pre></script><script>document.title='ran'</script><b>$\\bad$ \x1b[2J"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def hostile_runs(tmp_path):
    for name, height in (("plain", 1), (HOSTILE[-39:], 0.5)):
        group = write_group(
            tmp_path / "runs" / str(height), height, {"data": {"system_prompt": name}}
        )
        sample = {"step": 1, "group": 0, "prompt": HOSTILE, "completion": HOSTILE, "reward": None}
        (group / "seed=0" / "samples.jsonl").write_text(json.dumps(sample) + '\n{"step": 2, "co')
    return tmp_path / "runs"


def test_fail_if_worse(tmp_path):
    good, bad = write_group(tmp_path / "good"), write_group(tmp_path / "bad", 0.5)
    result = run_compare(bad, "--baseline", good, "--fail-if-worse", "--json", status=1)
    assert result.stderr == "cohort: bad is worse than the baseline.\n"
    assert json.loads(result.stdout)["groups"][1]["against_baseline"]["verdict"] == "worse"
    assert "good: better" in run_compare(good, "--baseline", bad, "--fail-if-worse").stdout
    alone = run_compare(good, "--baseline", good, "--fail-if-worse", status=2)
    assert "needs two groups" in alone.stderr


@pytest.mark.parametrize(
    ("curves", "status", "message"),
    [
        ([rising()[:2]] * 3, 1, "Steps after 2 do not count"),
        ([rising(), rising(), []], 1, "seed=2 has no value of reward"),
        ([[*rising()[:-2], None, None]] * 3, 1, "no finite reward at step 50"),
        ([rising() / 9], 2, "could never fail"),
    ],
)
def test_fail_if_worse_does_not_pass_what_it_cannot_judge(tmp_path, curves, status, message):
    old = write_group(tmp_path / "old", noise=0)
    for seed, curve in enumerate(curves):
        write_run(tmp_path / "new" / f"seed={seed}", curve, seed)
    assert message in run_compare(old, tmp_path / "new", "--fail-if-worse", status=status).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "holds no run"),
        (["--fail-if-worse"], "--baseline"),
        (["--baseline", "a=1 b=2"], "folder's path"),
        (["--html", "/"], "is a folder"),
        (["--margin", "nan"], "must be finite"),
        (["--plot", "a.gif"], ".svg"),
    ],
)
def test_refusals(tmp_path, arguments, message):
    assert message in run_compare(tmp_path, *arguments, status=2).stderr


def test_users_text_stays_text_in_every_output(hostile_runs, tmp_path):
    html, svg = tmp_path / "new" / "page.html", tmp_path / "plot.svg"
    result = run_compare(hostile_runs, "--html", html, "--plot", svg, "--axis", "time")
    assert "\x1b" not in result.stdout
    assert "▁" in result.stdout
    assert "<b>$\\bad$" in "".join(ElementTree.parse(svg).getroot().itertext())
    page = Page(html.read_text())
    assert page.texts.count(HOSTILE) == 4
    assert [tag for tag, _ in page.tags if tag in ("script", "b")] == ["script", "script"]
    links = {
        value for _, pairs in page.tags for key, value in pairs.items() if key in ("src", "href")
    }
    assert links == {"data:,"}


def test_the_level_follows_the_arm_that_learns_when_the_baseline_drifts_down(tmp_path):
    drifting, learning = (write_group(tmp_path / str(h), h, noise=0) for h in (-0.1, 1))
    result = json.loads(run_compare(drifting, learning, "--json").stdout)
    assert [group["reached"] for group in result["groups"]] == [0, 3]
    assert result["threshold"] == pytest.approx(0.9 * rising()[-5:].mean())


def test_the_plot_shades_the_steps_that_were_not_compared(tmp_path):
    plot = tmp_path / "plot.svg"
    run_compare(write_group(tmp_path / "runs"), "--plot", plot, "--steps", "30")
    assert "not compared" in plot.read_text()


# As much of a browser as the page's own script uses. Plotly records what it is asked to draw.
BROWSER = """
const drawn = {}, listeners = {}, ticked = {axis: ["step"], group: ["0", "1"]};
const Plotly = {react: (place, traces) => drawn[Object.values(place.dataset).join()] = traces};
class FormData { get = name => ticked[name][0]; getAll = name => ticked[name]; }
const places = charts.map(dataset => ({dataset, closest() {}}));
const document = {
  getElementById: id => ({addEventListener: (_, listener) => listeners[id] = listener}),
  querySelectorAll: name => name === ".chart" ? places : [],
};
"""


def test_the_pages_script_draws_each_groups_mean_and_follows_the_controls(tmp_path):
    groups = [write_group(tmp_path / "runs" / str(h), h, noise=0) for h in (1, 2)]
    run_compare(*groups, "--html", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    charts = [
        {"section": pairs["data-section"], "index": pairs["data-index"]}
        for _, pairs in Page(text).tags
        if pairs.get("class") == "chart"
    ]
    browser = quickjs.Context()
    browser.eval(f"const charts = {json.dumps(charts)};{BROWSER}")
    browser.eval(text.rpartition("<script>")[2].partition("</script>")[0])

    def lines():
        traces = json.loads(browser.eval("JSON.stringify(drawn)"))["scores,0"]
        return [(trace["x"], trace["y"]) for trace in traces if trace["line"]["width"]]

    steps = list(range(1, 51))
    assert lines() == [(steps, pytest.approx(rising(height=h), rel=1e-5)) for h in (1, 2)]
    browser.eval('ticked.group = ["1"]; ticked.axis = ["tokens"]; listeners.controls()')
    assert lines() == [([100 * n for n in steps], pytest.approx(rising(height=2), rel=1e-5))]


@pytest.mark.long
def test_the_page_draws_its_curves_in_a_browser_without_a_network(hostile_runs, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    run_compare(hostile_runs, "--html", tmp_path / "page.html", "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    command = ["unshare", "-rn", browser, *options, (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert "cohort: 2 groups of runs" in page.texts  # the title, which the completion would change
    assert page.texts.count(HOSTILE) == 4
    assert sum(pairs.get("class") == "js-line" for _, pairs in page.tags) == 2 * 3
