"""The reports in a real browser, on a wide screen and a narrow one."""

import html
import json
import math
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lab import programs
from paceline_cli import cluster_report, page
from paceline_cli.explain import Finding
from paceline_cli.usage import Usage
from paceline_core.api.usage_record import Row, Span, UsageRecord, Use
from paceline_core.times import parse_time
from tests.support import skip_tier

HOSTILE = '<img src="/leak"><script>fetch("/leak")</script>' + "x" * 150
MONDAY, HOUR = parse_time("2026-03-02"), 3600
# It opens the report at both widths, and writes down what the browser made of it.
FRAMES = """<!doctype html><link rel="icon" href="data:,">
<iframe src="/report" width="1200"></iframe><iframe src="/report" width="375"></iframe>
<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const box = (element) => element.getBoundingClientRect();
    const cut = (text, edge = box(text.closest("svg"))) =>
      box(text).left < edge.left - 1 || box(text).right > edge.right + 1;
    return {
      text: page.body.innerText,
      overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      lines: [...page.querySelectorAll("polyline")].filter((line) => box(line).width > 100).length,
      cut: [...page.querySelectorAll("svg text")].filter((t) => cut(t)).map((t) => t.textContent),
    };
  }));
</script>"""


def opened(report, folder):
    browser = programs.browser() or skip_tier("this needs Chromium, which `make setup` installs")
    asked = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.add(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((report if self.path == "/report" else FRAMES).encode())

    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={folder}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            argv = [browser, *flags, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"]
            dom = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True)
        finally:
            server.shutdown()
    views = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom.stdout, re.DOTALL)[1]))
    assert asked == {"/", "/report"}
    assert [(view["overflows"], view["cut"]) for view in views] == [(False, [])] * 2
    return views[0]


def generated_week(last_job="notebook"):
    """The H100s are fought over by day, and the T4s are held by idle shells."""
    spans = []
    for hour in range(7 * 24):
        busy = max(0.0, math.sin((hour % 24 - 7) / 16 * math.pi)) * (1 if hour < 120 else 0.3)
        shells = round(2 + 4 * busy)
        devices = {
            ("vision", "vision", "user-1", "detect", "NVIDIA H100"): Use(6, idle=0.4),
            ("speech", "speech", "user-2", "search", "NVIDIA H100"): Use(
                2, borrowed=2, idle=0.2, waited=round(10 * busy)
            ),
            ("speech", "speech", "user-3", "asr", "NVIDIA A100"): Use(
                held := round(4 + 6 * busy), idle=0.35 * held
            ),
            ("vision", "vision", "user-4", last_job, "Tesla T4"): Use(shells, idle=0.9 * shells),
            ("", "", "", "", "NVIDIA H100"): Use(capacity=8),
            ("", "", "", "", "NVIDIA A100"): Use(capacity=12),
            ("", "", "", "", "Tesla T4"): Use(capacity=16),
        }
        entries = [(Row(*row), use.times(HOUR)) for row, use in devices.items()]
        spans.append(Span(MONDAY + hour * HOUR, MONDAY + (hour + 1) * HOUR, entries))
    record = UsageRecord(since=MONDAY, detailed_since=MONDAY, through=MONDAY).extended(spans)
    return Usage(MONDAY, record.through, list(record.between(MONDAY, record.through)), record)


def test_the_clusters_report_says_what_to_buy(tmp_path):
    seen = opened(cluster_report.build(generated_week(HOSTILE)), tmp_path)
    assert re.search(r"Most waited for\s+NVIDIA H100", seen["text"]) and HOSTILE in seen["text"]
    assert "NVIDIA H100\t1,344\t1,344\t101\t8\t336" in seen["text"] and seen["lines"] == 9


@pytest.mark.parametrize("scale", [-0.000123456, 98765432])
def test_a_jobs_or_a_sweeps_page_fits_whatever_its_names_and_figures(tmp_path, scale):
    lines = {
        f"{n} on {HOSTILE}": [(0, scale), (9e5, scale * n), (1e6, math.nan)] for n in range(10)
    }
    tables = {"Jobs": [{"Job": HOSTILE, HOSTILE: "0.5"}]}
    report = page.render(HOSTILE, [Finding(HOSTILE, HOSTILE)], {HOSTILE: lines}, tables)
    seen = opened(report, tmp_path)
    assert seen["lines"] == 10 and "and 2 more" in seen["text"]
