import pytest

from kernelpool.shapes import read_problems


@pytest.fixture
def read(tmp_path):
    def read(content, name="shapes.txt", **hints):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems([path], **hints)

    return read


@pytest.fixture
def texts(read):
    """The problems of a source in which nothing is skipped."""

    def texts(*arguments, **hints):
        found = read(*arguments, **hints)
        assert not found.skipped
        return [str(problem) for problem in found.problems]

    return texts
