import pytest

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(3000)]


def test_the_raw_channels_example(scenario):
    assert "The total is 300, by verbs on rxe0" in scenario("raw_channels_example")[0]
