"""A benchmark must not resume from the results of other source code."""

import subprocess

from benchmarks.kept import source_commit


def test_the_name_of_the_source_changes_with_the_source_alone(tmp_path):
    def git(*words):
        author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
        subprocess.run(["git", *author, *words], cwd=tmp_path, check=True, capture_output=True)

    def name_after(file, text, *, commit):
        (tmp_path / file).write_text(text)
        if commit:
            git("add", ".")
            git("commit", "-m", text)
        return source_commit(tmp_path)

    git("init")
    (tmp_path / "src").mkdir()
    first = name_after("src/code.py", "one", commit=True)
    assert name_after("README.md", "words", commit=True) == first
    edited = [name_after("src/code.py", text, commit=False) for text in ("two", "three")]
    assert name_after("src/code.py", "one", commit=False) == first
    assert len({first, *edited, name_after("src/code.py", "four", commit=True)}) == 4
