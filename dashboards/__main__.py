from dashboards.boards import render
from lab.paths import CHART

for name, text in render().items():
    (CHART / "dashboards" / name).write_text(text)
