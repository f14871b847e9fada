"""The examples, and a stop under the real torchrun."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from paceline_core.contract import env
from paceline_core.contract.worker import Outcome, parse_summary
from tests.runtime.ranks import run
from tests.runtime.scripts import shuffle_shares
from tests.support import free_port

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
DIGITS = EXAMPLES / "digits" / "train.py"
LANGUAGE_MODEL = EXAMPLES / "language-model" / "train.py"


def test_digits_stops_under_torchrun_and_finishes_as_one_process(tmp_path):
    pytest.importorskip("sklearn")
    message = tmp_path / "message"
    variables = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        env.BACKEND: "gloo",
        env.CHECKPOINT_DIR: str(tmp_path / "saves"),
        env.TERMINATION_LOG: str(message),
    }
    script = [str(DIGITS), "--epochs", "2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    with subprocess.Popen(
        torchrun + script, env=variables, stdout=subprocess.PIPE, text=True
    ) as job:
        watchdog = threading.Timer(150, job.terminate)
        watchdog.start()
        line = job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        job.communicate(timeout=60)
        watchdog.cancel()
    assert re.fullmatch(r"epoch 1/2  loss \d\.\d{4}  shares \d+% \d+%\n", line)
    stopped = parse_summary(message.read_text())
    assert (stopped.outcome, stopped.saved_step) == (Outcome.INTERRUPTED, stopped.step)
    assert sum(rank.share for rank in stopped.ranks) == pytest.approx(1, abs=1e-3)

    message.write_text("")
    output = subprocess.check_output(
        [sys.executable, *script], env=variables, text=True, timeout=150
    )
    finished = parse_summary(message.read_text())
    assert (finished.outcome, finished.resumed_step) == (Outcome.FINISHED, stopped.step)
    assert finished.step == finished.total_steps == 24
    assert float(re.fullmatch(r"test accuracy: (\d\.\d{4})", output.splitlines()[-1])[1]) > 0.9


def tune(folder):
    """Run the example on a tiny GPT-2 made here: with one rank first, then with several."""
    sys.argv = ["train.py", "--model", str(folder / "tiny"), "--text", str(folder / "text.txt")]
    sys.argv += ["--output", str(folder / os.environ["WORLD_SIZE"]), "--batch-size", "8"]
    sys.argv += ["--max-tokens", "24", "--learning-rate", "1e-3"]
    if not (folder / "tiny").exists():
        make_tiny_model(folder / "tiny")
    shuffle_shares()
    runpy.run_path(str(LANGUAGE_MODEL), run_name="__main__")
    sys.stdout.flush()


def make_tiny_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(20)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w19").save_pretrained(folder)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 20, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, **no_dropout, bos_token_id=19, eos_token_id=19)
    GPT2LMHeadModel(config).double().save_pretrained(folder)


def test_the_language_model_is_that_of_one_process(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    lines = (" ".join(f"w{(n + k) % 19}" for k in range(1 + n * 7 % 40)) for n in range(60))
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    run(1, tune, tmp_path)
    run(2, tune, tmp_path)
    start, alone, shared = (
        safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("tiny", "1", "2")
    )
    # A key's bias has a gradient of zero, whose rounding Adam magnifies.
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-5)
    assert max((alone[name] - start[name]).abs().max() for name in alone) > 1e-3
