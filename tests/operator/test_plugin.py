"""The plugin's view. The e2e tests run its commands through kubectl."""

from rich.console import Console

from operator_objects import standalone
from specdecode_operator.plugin._view import render
from steered import COPYING, Steered


def shown(status, events=()):
    body = {
        "metadata": {"namespace": "team", "name": "chat", "generation": 2},
        "spec": {"replicas": 2, "model": {"source": "hf://org/target"}},
        "status": status,
    }
    console = Console(width=200, color_system=None)
    with console.capture() as captured:
        console.print(render(body, events))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_it_shows_acceptance_by_position_the_policy_and_the_rollout():
    world = Steered(speculation=standalone("hf://org/old", topK=1))
    world.edit(speculation=standalone("hf://org/new", topK=1))
    status = world.run(6, COPYING).status.to_json()
    status["speculation"]["acceptanceByPosition"] = [0.9, 0.5]
    lines = shown(status)
    assert {f"token 2 50% {15 * '█'}", "Rollout Progressing", "candidate hf://org/new"} <= set(
        lines
    )
    assert f"1 {world.status.tuning.settings.replace('/', ' ')} ← last traffic" in lines
    assert any("times the stable draft's time per token" in line for line in lines)


def test_a_resource_that_the_operator_has_not_seen_says_so():
    assert "Stale The operator has not seen the latest spec." in shown({})


def test_a_message_cannot_steer_the_terminal():
    event = {"lastTimestamp": "now", "reason": "Odd", "message": "[/red]\x1b[2J"}
    assert "Events now Odd: [/red] [2J" in shown({}, [event])
