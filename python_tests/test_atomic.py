import json
import os

import pytest

from mbaops.atomic import append, atomic_write, write_file
from mbaops.errors import printable

NOT_UTF8 = os.fsdecode(b"caf\xe9")


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path, file_size_limit):
    path = tmp_path / "a.txt"
    write_file(path, "old")
    for write in (write_file, append):
        with file_size_limit(10), pytest.raises(OSError, match=r"too large.*a\.txt"):
            write(path, "new" * 10)
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    append(path, "er")
    assert path.read_text() == "older"


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [NOT_UTF8, "a." + "b" * 253, "new/../c:%d/x.json", "x."])
def test_any_name_works_as_a_path_and_in_json(tmp_path, name):
    write_file(tmp_path / name, json.dumps(name, ensure_ascii=False))
    assert json.loads((tmp_path / name).read_text("utf-8")) == name


def test_a_replaced_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    write_file(tmp_path / "a", "new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_only_a_link_that_the_user_named_is_followed(tmp_path):
    link, folder = tmp_path / "link", tmp_path / "folder"
    link.symlink_to("target")
    write_file(link, "first", follow=True)
    assert link.is_symlink()
    write_file(link, "second")
    assert (link.read_text(), (tmp_path / "target").read_text()) == ("second", "first")
    folder.symlink_to("later/made")
    write_file(folder / "a", "inside")
    assert (tmp_path / "later/made/a").read_text() == "inside"


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_file(tmp_path / "pipe", "through", follow=True)
        assert pipe.read() == "through"


def test_names_are_printed_with_their_stray_bytes_spelled_out():
    assert printable(f"{NOT_UTF8} é\x1b") == r"caf\xe9 é\x1b"
