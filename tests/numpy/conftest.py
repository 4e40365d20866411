from tests.dropin.conftest import pool  # noqa: F401 (a fixture)
