import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, child_environment


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_every_plan(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=child_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    reference = "".join(page.read_text() for page in tmp_path.glob("api-*.html"))
    entries = set(re.findall(r' id="(rollflow[\w.]+)"', reference))
    assert set((ROOT / "tests/public_api.txt").read_text().split()) - entries == set()
    assert {"rollflow.Trainer.add_policy", "rollflow.workers.RolloutWorker.get_policy"} <= entries
    for page in (ROOT / "docs/algorithms").glob("*.md"):
        html = (tmp_path / "algorithms" / f"{page.stem}.html").read_text()
        assert 'class="mermaid"' in html and ">execution_plan<" in html, page.name
