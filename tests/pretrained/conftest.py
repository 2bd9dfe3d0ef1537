import hub_stand_in
import pytest


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    with hub_stand_in.as_the_hub(tmp_path, monkeypatch) as found:
        yield found
