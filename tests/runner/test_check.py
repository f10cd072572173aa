from pathlib import Path

import gymnasium
import pytest

from pgrun.runner import check


@pytest.fixture
def checked(command, monkeypatch):
    monkeypatch.setattr(check, "_MOST_EPISODES", 60)
    monkeypatch.setattr(check, "_MOST_SECONDS", 60)
    return lambda line, status=0: " ".join(command(f"check {line}", status=status).output.split())


def test_a_sound_environment_passes_and_nothing_is_written(checked):
    output = checked("env.id=errands:OneCall")
    assert "always 1 60 -50 -50 -50 20" in output, "it stays 2.5 floors away for 20 steps"
    assert "env.stateless=true would hold" in output and "µs" in output
    assert output.endswith("No fault found.") and not list(Path().iterdir())


@pytest.mark.parametrize(
    "line", ["env=cartpole", "env=taxi", "env=pendulum", "env.id=errands:Signpost"]
)
def test_other_spaces_pass(checked, line):
    assert "Fault" not in checked(line)


@pytest.mark.parametrize(
    ("bug", "status", "expected"),
    [
        ("unpaid", 0, "Warning Every episode returns 0"),
        ("blind", 0, "Warning 1 of the 2 inputs never varied"),
        ("frozen", 0, "Warning The observation never changes within an episode"),
        ("clock", 1, "Fault After a longer first episode"),
        ("void", 1, "Fault An observation was nan"),
        ("crash", 1, "Fault The environment raised KeyError"),
        ("unseeded", 1, "Fault The same seed and actions gave different results"),
        ("wear", 0, "env.stateless=true would not hold"),
    ],
)
def test_each_bug_is_named(checked, bug, status, expected):
    assert expected in checked(f"env.id=errands:Lift +env.kwargs.bug={bug}", status)


def test_an_observation_outside_its_bounds_is_named(checked):
    output = checked("env.id=errands:Lift +env.kwargs.speed=2")
    assert "Input 0 ranged from -40 to 40, which is outside its bounds" in output


@pytest.mark.parametrize(
    ("pair", "status", "expected"),
    [
        ("OneCall OneCall", 0, "step by step, as both are deterministic"),
        ("LateCall OneCall", 1, "at step 7 the reward is"),
        ("OtherDice Lift", 0, "in distribution"),
        ("SlowLift Lift", 1, "here and"),
        ("Dose Lift", 1, "The actions differ"),
    ],
)
def test_a_port_is_compared_with_its_original(checked, pair, status, expected):
    port, original = pair.split()
    assert expected in checked(f"env.id=errands:{port} --same-as errands:{original}", status)


def test_an_original_is_not_mistaken_for_a_port_of_the_same_name_or_given_its_limit(checked):
    Path("port.py").write_text(
        "import gymnasium, errands\n"
        "gymnasium.register('SlowLift-v0', errands.Lift)\n"
        "gymnasium.register('BriefLift-v0', errands.Lift, max_episode_steps=9)\n"
        "gymnasium.register('LongLift-v0', errands.Lift, max_episode_steps=15)"
    )
    try:
        assert "here and" in checked("env.id=port:SlowLift-v0 --same-as errands:SlowLift", 1)
        assert "here and" in checked("env.id=port:BriefLift-v0 --same-as port:LongLift-v0", 1)
        assert "It matches" in checked("env.id=port:BriefLift-v0 --same-as errands:Lift")
    finally:
        del gymnasium.registry["SlowLift-v0"]


def test_an_endless_episode_is_a_fault(checked, monkeypatch):
    monkeypatch.setattr(check, "_ENDLESS", 10)
    assert "Fault An episode had not ended after 10 steps" in checked("env.id=errands:Lift", 1)


def test_a_list_of_environments_is_refused(refusal):
    assert "one environment" in refusal("check env=cartpole,taxi")
