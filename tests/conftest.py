import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.shell import Shell  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
