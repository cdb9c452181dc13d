import shlex

import pytest

from maxmoe.parallel.hardware import CHIPS
from maxmoe.parallel.target import HOST, Target
from maxmoe.training.reporting.closing import log_next_commands
from maxmoe.training.reporting.metrics import StepReport
from maxmoe.training.reporting.progress import StepDisplay
from maxmoe.training.summary import peak_tflops

H100 = Target.of_chip(CHIPS["h100-80gb"])


def test_the_next_command_can_be_pasted_whatever_the_runs_name(caplog):
    caplog.set_level("INFO", "maxmoe")
    log_next_commands("runs/it's $(mine)", is_chat_model=True)
    words = shlex.split(caplog.messages[0].removeprefix("Next:"))
    assert words == ["python", "-m", "maxmoe.decode", "runs/it's $(mine)/config.yml", "interactive=true"]


@pytest.mark.parametrize(
    ("target", "quantization", "share"), [(H100, "", "40.4%"), (H100, "fp8", "20.2%"), (HOST, "", "")]
)
def test_a_run_ends_with_its_usual_share_of_the_cards_peak(target, quantization, share, caplog):
    caplog.set_level("INFO", "maxmoe")
    display = StepDisplay(range(3), 1, peak_tflops(quantization, target))
    others = ("learning/loss", "learning/total_weights", "perf/step_time_seconds", "perf/per_device_tokens_per_sec")
    for step, tflops in enumerate([3, 400, 410]):
        display.log_step(
            StepReport(step, dict.fromkeys(others, 1) | {"perf/per_device_tflops_per_sec": tflops}, [], {})
        )
    caplog.clear()
    display.finish(is_complete=True)
    assert caplog.messages == [f"Speed:   400.0 TFLOP/s a device, which is {share} of its peak (MFU)"] * bool(share)
