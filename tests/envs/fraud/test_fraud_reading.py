import json

import pytest

from jaxrl import UserError
from jaxrl_envs.fraud import setting
from jaxrl_envs.fraud.message_bank import encode
from jaxrl_envs.fraud.reading import read_scripts

SCAM = {"id": "a", "category": "otp_theft", "opener": "Bank here.", "escalation": "Send the OTP."}


def seen(path):
    return [(s.id, s.category, s.scam, s.texts) for s in read_scripts(path)]


def test_the_three_forms_of_a_template(write):
    turns = {"id": 2, "category": "QR", "turns": ["One", "Two", "Three"]}
    notice = {"id": "c", "category": "bills", "text": "Your bill is ready."}
    path = write("t.json", "\ufeff" + json.dumps({"note": 1, "templates": [SCAM, turns, notice]}))
    assert seen(path) == [
        ("a", "otp_theft", True, ("Bank here.", "Send the OTP.")),
        ("2", "qr", True, ("One", "Two", "Three")),
        ("c", "bills", False, ("Your bill is ready.",)),
    ]
    assert seen(path.parent) == seen(path)


def test_only_classic_shows_the_stage_directions(write):
    entry = SCAM | {"impersonation": "bank", "info_request": "otp", "link": "fake_kyc"}
    scripts = read_scripts(write("t.json", {"templates": [entry]}))
    assert encode(scripts).prefix(0, 2) == ("Bank here.", "Send the OTP.")
    classic = encode(scripts, classic=True).prefix(0, 2)
    assert len(classic) == 5 and classic[1].startswith("[IMPERSONATES: bank")


def test_a_scenario_keeps_every_sender_but_the_victim(write):
    lines = [{"sender": who, "text": f"by {who}"} for who in ("bank", "victim", "scammer")]
    row = {"id": "s", "attack_sequence": lines, "ground_truth": {"is_scam": False}}
    for path in write("s.jsonl", f"{json.dumps(row)}\n\n"), write("s.json", [row]):
        assert seen(path) == [("s", "benign", False, ("by bank", "by scammer"))]


def test_a_table_of_messages_or_of_conversations(write):
    single = write("m.csv", "Label;TEXT\nham;Hi, you\nSmishing;Pay now\n")
    assert [row[1:] for row in seen(single)] == [
        ("benign", False, ("Hi, you",)),
        ("smishing", True, ("Pay now",)),
    ]
    rows = "x,2,them,Pay,1\ny,1,them,Lunch?,0\nx,1,them,Hello,0\nx,3,victim,No,\n"
    threads = write("c.csv", f"conversation_id,turn,sender,text,is_scam\n{rows}")
    assert seen(threads) == [
        ("x", "scam", True, ("Hello", "Pay")),
        ("y", "benign", False, ("Lunch?",)),
    ]


def test_a_category_cannot_steer_a_terminal(write):
    (script,) = read_scripts(write("t.json", {"templates": [SCAM | {"category": "a\x1b[2j"}]}))
    assert script.category == "a\\x1b[2j"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"escalation": None}, r"template 2 \(id 'a'\): \"escalation\" is missing"),
        ({"opener": " "}, '"opener" cannot be'),
        ({"intent": "joy"}, '"intent" cannot be "joy"'),
        ({"turns": ["Hi"]}, "give one of"),
        ({"asks": [3]}, "names message 3"),
        ({"opener": "half a pair \ud83d"}, '"opener" cannot be'),
    ],
)
def test_a_malformed_template_is_named(write, change, message):
    with pytest.raises(UserError, match=message):
        read_scripts(write("t.json", {"templates": [SCAM, SCAM | change]}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", '{"templates": [\n{"id": }]}', "line 2, column 8"),
        ("t.json", {"templates": []}, "at least one template"),
        ("t.json", [SCAM], "bare templates"),
        ("s.jsonl", {"attack_sequence": []}, 'line 1: "ground_truth" is missing'),
        ("m.csv", "text,kind\nHi,1\n", "no 'label' column"),
        ("m.csv", "text,label\nHi,1\nHo,maybe\n", "column 'label'.*maybe"),
        ("m.csv", "text,label\nHi,1\nHo,\n", "label is missing"),
        ("m.csv", "", "empty"),
    ],
)
def test_a_malformed_file_is_named(write, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_scripts(write(name, content))


def test_what_cannot_be_played_or_learned_is_refused(write):
    with pytest.raises(UserError, match="holds no scam"):
        setting.playable(write("m.csv", "text,label\nHi,0\n"), classic=False)
    only_scams = write("t.json", {"templates": [SCAM]})
    with pytest.warns(match="only scams"), pytest.raises(UserError, match="needs 10 of each"):
        setting.learnable(only_scams, None, 0)
    long = write("long.json", {"templates": [{"id": "l", "category": "x", "turns": ["Hi"] * 101}]})
    with pytest.raises(UserError, match="'l' has 101 messages"):
        encode(read_scripts(long))


@pytest.mark.reference
def test_every_real_file_is_read_whole(reference):
    folder = reference / "data" / "fraud"
    for file in (folder / "templates").glob("*.json"):
        scripts = read_scripts(file)
        assert len(scripts) == len(json.loads(file.read_text("utf-8"))["templates"])
        assert {script.scam for script in scripts} == {not file.name.startswith("benign")}
    lines = (folder / "scenarios.jsonl").read_text("utf-8").strip().split("\n")
    labels = [json.loads(line)["ground_truth"]["is_scam"] for line in lines]
    assert [script.scam for script in read_scripts(folder / "scenarios.jsonl")] == labels
