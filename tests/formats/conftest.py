from tests.core.conftest import any_engine, cpu_engine, poison_free_frames, seed  # noqa: F401
