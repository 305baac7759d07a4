import json
import socket
import subprocess
from importlib.metadata import version

import pytest

from servers import SPECDECODE
from specdecode_control.drafts import Algorithm
from specdecode_control.failures import LoadError, Reason
from specdecode_control.policy import Band
from specdecode_runtime.cli.speculation_flags import SpeculationFlags
from tiny_models import write_model, write_noisy_copy


def run(*arguments):
    return subprocess.run([SPECDECODE, *map(str, arguments)], capture_output=True, check=False)


def test_generate_gives_one_answer_plainly_or_drafted_and_alone_or_from_a_file(tmp_path):
    target = write_model(tmp_path / "target")
    draft = write_noisy_copy(target, tmp_path / "draft")
    file = tmp_path / "prompts.jsonl"
    file.write_text('{"turns": ["a", "b"]}\n\n{"prompt": "Hello", "category": "chat"}\n')
    common = "generate", "--model-path", target, "--max-tokens=20", "--temperature=1", "--seed=4"

    plain = run(*common, "--threads=1", "--prompt=Hello", "--speculative-algorithm=none")
    drafted = run(
        *common, "--threads=1", "--prompts", file, "--speculative-draft-model-path", draft
    )
    assert (plain.returncode, drafted.returncode) == (0, 0)
    turns, hello = map(json.loads, drafted.stdout.splitlines())
    assert len(turns["answers"]) == 2
    assert hello == {"line": 3, "category": "chat", "answers": [plain.stdout.decode()[:-1]]}
    assert b"acceptance length" in drafted.stderr


def test_generate_ends_quietly_when_its_reader_has_gone(tmp_path):
    flags = f"--model-path={write_model(tmp_path)}", "--threads=1", "--prompt=Hello"
    pipe = subprocess.PIPE
    with subprocess.Popen([SPECDECODE, "generate", *flags], stdout=pipe, stderr=pipe) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_generate_needs_a_prompt():
    result = run("generate", "--model-path=/no/model")
    assert result.returncode == 2
    assert b"--prompt TEXT or --prompts FILE" in result.stderr


def failure_of_serve(tmp_path, *flags):
    log = tmp_path / "termination-log"
    result = run("serve", "--model-path=/no/model", "--port=0", "--termination-log", log, *flags)
    assert result.returncode == 1
    assert json.loads(result.stderr.splitlines()[-1])["message"] == log.read_text()
    return LoadError.parse(log.read_text())


def test_a_missing_model_goes_to_the_termination_log(tmp_path):
    failure = failure_of_serve(tmp_path)
    assert failure.reason is Reason.MODEL_NOT_FOUND
    assert "/no/model" in failure.message


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            f"{port}: Address already in use" in failure_of_serve(tmp_path, "--port", port).message
        )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key="], "--api-key is empty"),
        (["--admin-audience=a/b"], "need each other"),
        (["--config-dir=/no/folder"], "/no/folder/drafts.json"),
        (["--config-dir=/no/folder", "--speculative-num-steps=3"], "give only one"),
    ],
)
def test_settings_that_cannot_work_stop_the_server(tmp_path, flags, cause):
    failure = failure_of_serve(tmp_path, *flags)
    assert failure.reason is Reason.INVALID_SETTINGS
    assert cause in failure.message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"speculative_num_steps": 64}, "--speculative-num-steps must be from 0 to 63"),
        ({"speculative_num_draft_tokens": 0}, "--speculative-num-draft-tokens must be from 1"),
        ({"speculative_ngram_min_bfs_breadth": 11}, "--speculative-ngram-min-bfs-breadth must"),
        ({"speculative_algorithm": Algorithm.STANDALONE}, "needs --speculative-draft-model-path"),
        ({"speculative_algorithm": Algorithm.NONE, "speculative_eagle_topk": 2}, "no effect"),
    ],
)
def test_a_bad_speculation_flag_is_named(flags, cause):
    with pytest.raises(LoadError, match=cause):
        SpeculationFlags(**flags).speculation()


def test_the_default_is_self_tuned_within_ceilings():
    limits = SpeculationFlags().speculation().limits
    assert limits.ceiling == Band(steps=8, top_k=4, draft_tokens=16)


def test_the_fixed_default_is_a_short_ngram_chain_on_a_cpu():
    speculation = SpeculationFlags(tuning="fixed").speculation()
    assert speculation.drafts.stable.algorithm is Algorithm.NGRAM
    assert speculation.policies["cpu"].bands == (Band(steps=2, top_k=1, draft_tokens=3),)


def test_the_version_is_the_packages():
    assert run("--version").stdout.decode() == f"specdecode {version('specdecode')}\n"
