"""Text from other hosts stays text in the tables of `ibsync doctor` and `ibsync bench`."""

import pytest

from ibsync.bench import bandwidth, train
from ibsync.cli.main import main
from ibsync.doctor import machine
from ibsync.doctor.findings import Finding

NAME = "a\nforged\r\x1b[2J\u2028"
SHOWN = r"a\nforged\r\x1b[2J\u2028"


@pytest.fixture
def count_shown(capsys):
    def count():
        output = capsys.readouterr().out
        assert output.replace("\n", "").isprintable()
        return output.count(SHOWN)

    return count


def test_the_doctors_findings(monkeypatch, count_shown):
    monkeypatch.setattr(machine, "check_machine", lambda _: [Finding("note", NAME, NAME, NAME)])
    assert main(["doctor"]) == 0
    assert count_shown() == 3


def test_the_bandwidth_table(count_shown):
    bandwidth.print_tables([bandwidth.Table("UDP", NAME, NAME, NAME, iter(()))], False)
    assert count_shown() == 3


def test_the_training_table(count_shown):
    row = train.Row("ibsync", 1, 1, 1, 1.0, 1.0, 1.0, NAME)
    train.print_table(train.Setting(NAME, NAME, "fp32", 1, 1, 1), [row])
    assert count_shown() == 3
