import asyncio
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

from servers import Server
from specdecode_runtime import bench
from specdecode_runtime.bench import BenchError, Prompt, Target, Workload, measure, summarize
from specdecode_runtime.cli import app
from specdecode_runtime.prompts import user_message
from tiny_models import write_model

LONG = "A prompt that fills several pages of the prefix cache."
PROMPTS = [
    Prompt(messages=[user_message(LONG)], category="chat"),
    Prompt(messages=[user_message("one")], follow_ups=("two",), category="turns"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_model(tmp_path_factory.mktemp("model")), key="key") as server:
        yield server


class _PlainerServer(BaseHTTPRequestHandler):
    """Stands for another maker's server, which refuses `cache_salt` and gives no usage."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        refused = "cache_salt" in body
        self.server.seen.append((self.path, body))
        self.send_response(400 if refused else 200)
        self.end_headers()
        deltas = [{"role": "assistant"}, {"content": "a\u2028"}, {"content": "b"}, {"content": "c"}]
        for choice in [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]:
            event = json.dumps({"choices": [choice]}, ensure_ascii=False)
            self.wfile.write(f"data:{event}\r\n\r\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def plainer():
    with ThreadingHTTPServer(("127.0.0.1", 0), _PlainerServer) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_targets_take_turns_and_no_run_profits_from_an_earlier_one(server):
    order = []

    def target(algorithm):
        async def prepare():
            order.append(algorithm)
            server.draft_with(algorithm)

        return Target(algorithm, f"{server.url}/v1/", api_key="key", prepare=prepare)

    workload = Workload(prompts=PROMPTS, streams=3, rounds=2, max_tokens=40, ignore_eos=True)
    results = asyncio.run(measure([target("NONE"), target("NGRAM")], workload))

    assert order[2:] == ["NONE", "NGRAM", "NGRAM", "NONE"] * 2
    assert not results.tagged
    runs = results.runs["NGRAM"]
    assert [len(run.replies) for run in runs] == [3, 6, 3, 6]
    assert {reply.cached_tokens for run in runs for reply in run.replies} == {0}
    assert len({reply.accepted_tokens for run in runs[::2] for reply in run.replies}) == 1
    assert summarize(results).overall["NGRAM"].same_text == 4


def test_a_server_without_salts_or_usage_gets_tagged_prompts_and_counted_chunks(server, plainer):
    targets = [
        Target("ours", server.url, api_key="key"),
        Target("theirs", plainer.url, model="m", flush_path="/flush"),
    ]
    results = asyncio.run(measure(targets, Workload(prompts=PROMPTS[:1], rounds=2, max_tokens=4)))

    paths, bodies = zip(*plainer.seen[-4:], strict=True)
    assert paths == ("/flush", "/v1/chat/completions") * 2
    first, second = (body["messages"][0]["content"] for body in bodies[1::2])
    assert first != second
    assert first.endswith(LONG)
    (reply,) = results.runs["theirs"][0].replies
    assert (reply.text, reply.tokens) == ("a\u2028bc", 3)
    assert len(summarize(results).notes) == 2


def test_a_refusal_names_the_server_and_the_line(server):
    too_long = Workload(prompts=[Prompt(messages=[user_message("x" * 600)], line=7)])
    with pytest.raises(BenchError, match=rf"line 7, {server.url} answered .* 400.*context length"):
        asyncio.run(measure([Target("a", server.url, api_key="key")], too_long))
    with pytest.raises(BenchError, match="401"):
        asyncio.run(measure([Target("a", server.url)], too_long))


def test_the_command_prints_tables_or_json(server, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text('{"prompt": "a", "category": "x"}\n{"prompt": "b", "category": "[y]"}')
    command = ["bench", f"--prompts={file}", "--api-key=key", "--max-tokens=8", "--ignore-eos"]
    command += [f"--url=old={server.url}", f"--url=new={server.url}"]

    tables = CliRunner().invoke(app, command).stdout
    assert all(word in tables for word in ("Decoding", "Prefill", "[y]", "overall", "2/2"))
    report = json.loads(CliRunner().invoke(app, [*command, "--json", "--raw"]).stdout)
    assert report["overall"]["new"]["decode_speedup"]["pairs"] == 2
    assert report["runs"]["old"][0]["replies"][0]["prompt_tokens"] == 1


def test_the_command_reports_a_broken_prompt_file(server, tmp_path):
    (tmp_path / "bad").write_text("\n{")
    result = CliRunner().invoke(app, ["bench", f"--url={server.url}", f"--prompts={tmp_path}/bad"])
    assert result.exit_code == 1
    assert "line 2" in result.stderr


def test_a_targets_extra_body_joins_its_requests(plainer):
    target = Target("other", plainer.url, model="any", extra_body={"repeat_penalty": 1.0})
    asyncio.run(measure([target], Workload(prompts=PROMPTS[:1])))
    assert {body["repeat_penalty"] for _, body in plainer.seen} == {1.0}


def test_the_commands_flags_shape_its_requests(plainer, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "a"}')
    flags = "--model=m --flush-path=flush --streams=2 --rounds=2 --max-tokens=9 --temperature=0.5"
    flags += f" --seed=70 --ignore-eos --url={plainer.url} --prompts={tmp_path}/prompts"
    assert CliRunner().invoke(app, f"bench {flags}").exit_code == 0
    paths, bodies = zip(*plainer.seen[-6:], strict=True)
    assert paths == ("/flush", "/v1/chat/completions", "/v1/chat/completions") * 2
    asked = [body for body in bodies if body]
    assert sorted(body["seed"] for body in asked) == [70, 71, 72, 73]
    expected = {"model": "m", "max_tokens": 9, "temperature": 0.5, "ignore_eos": True}
    assert all(body.items() >= expected.items() for body in asked)


def test_the_command_gives_up_on_a_silent_server_and_counts_its_keys(tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "a"}')
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = f"bench --url=127.0.0.1:{silent.getsockname()[1]} --prompts={tmp_path}/prompts"
        assert "ReadTimeout" in CliRunner().invoke(app, f"{command} --timeout=0.1").stderr
        two_keys = CliRunner().invoke(app, command, env={"SPECDECODE_API_KEY": "a b"})
    assert "once for each of 1 URLs" in two_keys.stderr


@pytest.mark.parametrize("empty", [{"prompts": []}, {"streams": 0}, {"rounds": 0}])
def test_a_workload_without_work_is_refused(plainer, empty):
    with pytest.raises(BenchError, match="at least one"):
        asyncio.run(measure([Target("a", plainer.url)], Workload(**{"prompts": PROMPTS} | empty)))


def test_the_exported_names_are_those_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", page.partition("### From Python")[2], re.MULTILINE)
    listed = {name: getattr(bench, name) for name in re.findall(r"`(\w+)", " ".join(rows))}
    assert listed.keys() == set(bench.__all__)
