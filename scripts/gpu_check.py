"""Test and time the GPU path, offline, and write one report. A step that fails does not stop the others.

This file imports only the standard library, so a broken installation is reported too.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

ROOT = Path(__file__).parents[1]
TIME_LIMIT_SECONDS = 525
_REHEARSAL_LIMIT_SECONDS = 1800  # a busy CPU is no fault, so this only ends a hang
_KEPT_CHARACTERS = 12_000  # of a step's output, from its end
_OTHER_RUNS = "not two_ranks and not losses and not whisper"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}
_DESCRIBE_MACHINE = """
import importlib.metadata, os, platform, shutil, subprocess
print(platform.platform(), "with", os.cpu_count(), "cores; Python", platform.python_version())
for name in ("torch", "torchaudio", "transformers", "accelerate", "datasets", "peft"):
    print(name, importlib.metadata.version(name))
if shutil.which("nvidia-smi"):
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv"])
import torch
print("CUDA", torch.version.cuda, "is usable" if torch.cuda.is_available() else "is NOT usable")
"""


@dataclass(frozen=True)
class Step:
    title: str
    arguments: list[str]  # of python
    share: float  # of the time limit


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str


def plan(tiny: bool) -> list[list[Step]]:
    """Return the stages. Steps of one stage run at the same time, so a timed step has a stage to itself."""
    model = "--model=tiny" if tiny else "--model=xls-r"
    w2v_bert = "--model=tiny-w2v-bert" if tiny else "--model=w2v-bert"
    training = ["-m", "benchmarks.training", "--rounds=1"]
    training += ["--clips=100", "--warm_steps=1", "--steps=2"] if tiny else ["--clips=2500", "--steps=30"]
    transcribing = ["-m", "benchmarks.transcribe", "tiny" if tiny else "xls-r", "--recordings=1"]
    transcribing.append("--minutes=1" if tiny else "--minutes=60")
    whisper = ["-m", "benchmarks.whisper_training", "--rounds=1"]
    whisper += ["--model=tiny-whisper", "--steps=2"] if tiny else ["--model=whisper-small", "--steps=12"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    tests = [
        Step("The fast path's tests", [*pytest, "tests/modeling/fast/test_fast.py", "-k", "cuda"], 0.22),
        Step("Whole runs' tests", [*pytest, "tests/test_gpu.py", "-k", _OTHER_RUNS], 0.22),
        Step("Whisper's tests", [*pytest, "tests/test_gpu.py", "-k", "whisper"], 0.22),
        Step("Two ranks' tests", [*pytest, "tests/test_gpu.py", "-k", "two_ranks"], 0.22),
        Step("Compiled layers' tests", [*pytest, "tests/test_gpu.py", "-k", "losses"], 0.22),
    ]
    compiled = [
        *training,
        model,
        "--no_peers",
        "--torch_compile_backend=" + ("eager" if tiny else "inductor"),
    ]
    return [
        [
            Step("The machine", ["-c", _DESCRIBE_MACHINE], 0.22),
            *(tests[:1] if tiny else tests),
            Step("Train, kill, resume and transcribe", ["-m", "benchmarks.kill_and_resume", model], 0.22),
            Step("The default run", ["-m", "benchmarks.default_run", w2v_bert], 0.22),
        ],
        [Step("Training speed, and a profile", [*training, model, "--profile"], 0.24)],
        [Step("w2v-BERT's training speed", [*training, w2v_bert], 0.22)],
        [Step("Whisper's training speed", whisper, 0.08)],
        [Step("Decoding speed", transcribing, 0.09)],
        [Step("The fast path's parts", ["-m", "benchmarks.parts", model], 0.05)],
        [Step("Training speed with compiled layers", compiled, 0.1)],
    ]


def run_stage(steps: list[Step], deadline: float) -> list[Outcome]:
    """Run `steps` at the same time, and end those that outlast `deadline`, on the monotonic clock."""
    started = time.monotonic()
    running = []
    for step in steps:
        log = TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        running.append((step, process, log))
    outcomes = []
    try:
        for step, process, log in running:
            try:
                code = process.wait(max(deadline - time.monotonic(), 0))
                verdict = "passed" if code == 0 else f"FAILED with exit code {code}"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
            with log:
                log.seek(0)
                output = log.read().decode(errors="replace")
            outcomes.append(Outcome(step, verdict, time.monotonic() - started, output))
    finally:
        for _, process, _ in running:  # with their loader workers and ranks, which would hold the GPU
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return outcomes


def run_all(stages: list[list[Step]], limit_seconds: float, report: Path) -> list[Outcome]:
    """Run the stages, and rewrite the report after each. A stage may use the time that earlier ones left."""
    deadline = time.monotonic()
    outcomes = []
    for steps in stages:
        deadline += max(step.share for step in steps) * limit_seconds
        for outcome in run_stage(steps, deadline):
            print(f"{outcome.step.title}: {outcome.verdict}", flush=True)
            outcomes.append(outcome)
        draft = report.with_name(f".{report.name}.partial")
        draft.write_text(describe(outcomes), encoding="utf-8")
        draft.replace(report)
    return outcomes


def describe(outcomes: list[Outcome]) -> str:
    lines = ["# klaam-pipeline's GPU check", "", "| Step | Result | Ended within |", "|---|---|---|"]
    lines += [
        f"| {outcome.step.title} | {outcome.verdict} | {outcome.seconds:.0f} s |" for outcome in outcomes
    ]
    for outcome in outcomes:
        arguments = outcome.step.arguments
        command = "" if arguments[0] == "-c" else f"$ python {shlex.join(arguments)}\n"
        output = outcome.output[-_KEPT_CHARACTERS:].replace(str(Path.home()), "~").strip()
        lines += ["", f"## {outcome.step.title}", "", "````", command + output, "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("gpu_check.md"), help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="rehearse with a tiny model, as on a CPU")
    arguments = parser.parse_args()
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    limit_seconds = _REHEARSAL_LIMIT_SECONDS if arguments.tiny else TIME_LIMIT_SECONDS
    outcomes = run_all(plan(arguments.tiny), limit_seconds, arguments.report)
    print(f"The report is {arguments.report}")
    return 0 if all(outcome.verdict == "passed" for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
