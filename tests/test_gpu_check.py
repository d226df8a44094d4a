import sys
import time

import pytest

from scripts.gpu_check import Step, plan, run_all
from tests.making import ROOT, run_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read memory from /proc")


@pytest.mark.slow
def test_the_gpu_check_rehearsed_at_a_tiny_size(tmp_path):
    result = run_process(ROOT / "scripts/gpu_check.sh", "--tiny", cwd=tmp_path)
    report = (tmp_path / "gpu_check.md").read_text()
    assert result.returncode == 0, report
    for expected in (
        "Going on from",
        "every step was taken once: yes",
        "the layers were fine-tuned: yes",
        "baseline:",
        "Profile of",
        "pipeline",
        "seq2seq recipe",
    ):
        assert expected in report


def test_the_gpu_check_goes_on_past_a_failure_and_a_hang(tmp_path):
    failing = Step("Fails", ["-c", "raise RuntimeError('no kernel image')"], 0.2)
    hanging = Step("Hangs", ["-c", "import time; print('so far'); time.sleep(600)"], 0.2)
    last = Step("Works", ["-c", "import os; print('offline:', os.environ['HF_HUB_OFFLINE'])"], 0.8)
    started = time.monotonic()
    outcomes = run_all([[failing, hanging], [last]], 15, tmp_path / "report.md")
    assert time.monotonic() - started < 300
    assert [outcome.verdict for outcome in outcomes] == ["FAILED with exit code 1", "OUT OF TIME", "passed"]
    for expected in ("no kernel image", "so far", "offline: 1"):
        assert expected in (tmp_path / "report.md").read_text()


def test_the_stages_share_the_time_limit():
    assert sum(max(step.share for step in stage) for stage in plan(tiny=False)) == pytest.approx(1)
