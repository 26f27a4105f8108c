"""The settings that the language commands give their process, and their store of programs."""

import gc
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import full_disk

from ferrax.cli import _programs, main
from ferrax.cli._programs import Programs

LAUNCHER = """
import gc, json, os, sys
from ferrax.cli import _process

_process.prepare()
with _process.without_pytorch():
    hidden = "torch" in sys.modules
tunables = os.environ.get("GLIBC_TUNABLES")
own = gc.get_threshold()[0] == 50_000
print(json.dumps([tunables, own, hidden, "torch" in sys.modules, sys.argv[1:], input()]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize(
    ("start", "given", "tunables", "is_ours"),
    [
        (["ferrax"], None, "glibc.malloc.hugetlb=1", True),
        (["ferrax"], "glibc.malloc.arena_max=2", "glibc.malloc.arena_max=2", True),
        (["mine.py"], None, None, False),
        (["-c", "import runpy; runpy.run_path('ferrax', run_name='__main__')"], None, None, False),
    ],
)
def test_only_the_command_changes_its_process(start, given, tunables, is_ours, tmp_path):
    for name in ("ferrax", "mine.py"):
        (tmp_path / name).write_text(LAUNCHER)
    env = {name: x for name, x in os.environ.items() if name != "GLIBC_TUNABLES"}
    env |= {"GLIBC_TUNABLES": given} if given else {}
    words = ["generate", "a 'b' é", ""]
    printed = subprocess.check_output(
        [sys.executable, *start, *words], input=b"typed\n", cwd=tmp_path, env=env
    )
    assert json.loads(printed) == [tunables, is_ours, is_ours, False, words, "typed"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    return tmp_path


def test_a_call_of_main_changes_no_setting(home):
    before = dict(os.environ), gc.get_threshold(), dict(jax.config.values)
    assert main(["finetune", "model", str(home / "missing.jsonl"), "--out", str(home / "a")]) == 2
    assert (dict(os.environ), gc.get_threshold(), dict(jax.config.values)) == before
    assert not list(home.iterdir())


@pytest.fixture
def stores(home, monkeypatch):
    """The stores that `use_cache` gives to JAX, whose own settings stay those of the tests."""
    found = []
    monkeypatch.setattr(_programs, "keep_compiled_programs", lambda store, _: found.append(store))
    monkeypatch.setattr(_programs, "_set_default", lambda *_: None)
    return found


def test_the_folder_is_private(home, stores):
    _programs.use_cache()
    stores[0].put("key", b"code")
    folder = home / "ferrax" / "programs"
    assert (len(list(folder.iterdir())), folder.stat().st_mode & 0o777) == (1, 0o700)
    for path in (folder, folder.parent):
        path.chmod(0o770)
        _programs.use_cache()
        path.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
        _programs.use_cache()
    assert len(stores) == 1


def test_the_users_own_folder_wins(home, stores, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(home / "mine"))
    _programs.use_cache()
    assert (stores, list(home.iterdir())) == ([], [])


def test_a_folder_that_cannot_be_made_is_done_without(home, stores):
    (home / "ferrax").write_text("a file")
    _programs.use_cache()
    assert not stores


def test_another_machine_does_not_get_the_program(tmp_path):
    Programs(tmp_path, b"avx512", 999).put("key", b"code")
    found = [Programs(tmp_path, machine, 999).get("key") for machine in (b"avx512", b"avx2")]
    assert found == [b"code", None]


@given(st.binary(min_size=1), st.integers(0), st.booleans())
def test_a_damaged_file_is_not_run_and_is_replaced(tmp_path_factory, code, place, is_cut):
    store = Programs(folder := tmp_path_factory.mktemp("store"), b"", 2**20)
    store.put("key", code)
    (file,) = folder.iterdir()
    content = bytearray(file.read_bytes())
    content[place := place % len(content)] ^= 1
    file.write_bytes(content[:place] if is_cut else content)
    assert store.get("key") is None
    store.put("key", code)
    assert store.get("key") == code


def test_a_full_or_missing_folder_raises_nothing(tmp_path):
    store = Programs(tmp_path, b"", 2**20)
    with full_disk(100):
        store.put("key", bytes(1000))
    assert (store.get("key"), list(tmp_path.iterdir())) == (None, [])
    tmp_path.rmdir()
    store.put("key", b"code")
    assert store.get("key") is None


def test_what_was_used_longest_ago_is_deleted(tmp_path):
    store = Programs(tmp_path, b"", 2500)
    (tmp_path / ".draft-of-a-killed-run").write_bytes(bytes(300))
    for key in "ab":
        store.put(key, bytes(1000))
        for file in tmp_path.iterdir():  # a file system's clock may be coarse
            os.utime(file, (0, file.stat().st_mtime - 10 - 10 * file.name.startswith(".")))
    assert store.get("a")
    store.put("c", bytes(1000))
    store.put("too large", bytes(2500))
    assert [key for key in ("a", "b", "c", "too large") if store.get(key)] == ["a", "c"]
    assert len(list(tmp_path.iterdir())) == 2


def test_runs_that_share_the_folder_get_whole_programs_or_none(tmp_path):
    def run(_):
        store = Programs(tmp_path, b"", 250_000)
        for key in "abcabc":
            store.put(key, key.encode() * 100_000)
            assert store.get(key) in (None, key.encode() * 100_000)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 250_000
