"""Finding pretrained files, in folders and on a hub that runs on this machine."""

import hashlib
import http.server
import json
import pickle
import sys
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import ferrax as fx
from ferrax.models.pretrained.hub import locate

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1.5, -(2.0**100)], jnp.bfloat16)
CONFIG = {"config.json": b'{"size": 3}'}
WHOLE = CONFIG | {"model.safetensors": safetensors.numpy.save({"a": A, "b": B})}
SHARDS = {"one.safetensors": {"a": A}, "two.safetensors": {"b": B}}


def sharded(places):
    index = {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}
    return CONFIG | index | {name: safetensors.numpy.save(x) for name, x in SHARDS.items()}


SHARDED = sharded({"a": "one.safetensors", "b": "two.safetensors"})
PICKLED = CONFIG | {"pytorch_model.bin": pickle.dumps({})}
layouts = pytest.mark.parametrize("files", [WHOLE, SHARDED], ids=["whole", "sharded"])


def folder(path, files):
    path.mkdir(exist_ok=True, parents=True)
    for name, data in files.items():
        (path / name).write_bytes(data)
    return path


def assert_loads(pretrained):
    assert pretrained.config == {"size": 3}
    tensors = {name: x.read() for name, x in pretrained.stored().items()}
    assert tensors.keys() == {"a", "b"}
    np.testing.assert_array_equal(tensors["a"], A, strict=True)
    np.testing.assert_array_equal(tensors["b"], B, strict=True)


@layouts
def test_a_folder_needs_no_extra_and_wins_over_a_name(files, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    assert_loads(locate(folder(tmp_path / "me" / "model", files)))
    assert_loads(locate("me/model"))
    with pytest.raises(ImportError, match=r"no folder 'me/other'.*pip install huggingface_hub"):
        locate("me/other")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_a_windows_editor_saved(encoding, tmp_path):
    files = WHOLE | {"config.json": '{\r\n"size": 3}'.encode(encoding)}
    assert_loads(locate(folder(tmp_path, files)))


@pytest.mark.slow
def test_an_adapter_is_not_taken_for_a_model_or_passed_over(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"holds an adapter.*load_adapter"):
        fx.models.load(tmp_path)
    sizes = {"context_length": 4, "features": 4, "num_heads": 1, "num_layers": 1}
    fx.models.GPT(5, **sizes, rngs=nnx.Rngs(0)).save_pretrained(tmp_path / "whole")
    (tmp_path / "whole/adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"also holds an adapter.*load_adapter"):
        fx.models.load(tmp_path / "whole")


def test_sources_that_are_no_model(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(folder(tmp_path, WHOLE))
    for source in ("./typo", "", "a/b/c", str(tmp_path / "typo"), type(tmp_path)("me/model")):
        with pytest.raises(FileNotFoundError, match="There is no folder"):
            locate(source)
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        locate("model.safetensors")
    with pytest.raises(ValueError, match="Leave out revision"):
        locate(tmp_path, revision="main")
    with pytest.raises(TypeError, match="not NoneType"):
        locate(None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json"),
        ({"config.json": b""}, "not valid JSON"),
        ({"config.json": b'{\n"size": 3 "a"}'}, "not valid JSON.*line 2"),
        ({"config.json": b'{"\xff": 3}'}, "not valid JSON"),
        ({"config.json": b"[" * 200_000}, "not valid JSON"),
        ({"config.json": b"[3]"}, "must hold a JSON object"),
        ({"config.json": b" " * 2**24 + b"{}"}, "limit of 16 MiB"),
        (CONFIG, "has no weights"),
        (PICKLED, "only pickled weights"),
        (CONFIG | {"model.safetensors": pickle.dumps({})}, "unpickles nothing"),
        (CONFIG | {"model.safetensors": WHOLE["model.safetensors"][:-1]}, "cut short"),
        (sharded(["one.safetensors"]), "needs a weight_map"),
        (sharded({"a": "../one.safetensors"}), "in the same folder"),
        (sharded({"a": "three.safetensors"}), "lacks three.safetensors"),
        (sharded({"a": "two.safetensors"}), "lacks the tensor 'a'"),
    ],
)
def test_broken_folders(files, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        locate(folder(tmp_path, files)).stored()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        owner, name, _, revision, file = self.path.strip("/").split("/", 4)
        commit = hub.branches.get(revision, revision)
        data = hub.commits.get(commit, {}).get(file)
        status, error = 200, ""
        if name == "gated":
            status, error = 403, "GatedRepo"
        elif name.isdigit():
            status, error = int(name), ""
        elif (owner, name) != ("me", "model"):
            status, error = 404, "RepoNotFound"
        elif commit not in hub.commits:
            status, error = 404, "RevisionNotFound"
        elif data is None:
            status, error = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        if status == 401:
            self.send_header("X-Error-Message", "Invalid credentials in Authorization header")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data or b"").hexdigest())
        self.send_header("Content-Length", len(data or b""))
        self.end_headers()
        return data or b""

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.send_error(404)
        self.server.downloads.append(self.path.rpartition("/")[2])
        data = self.do_HEAD()
        self.wfile.write(b"" if self.server.drops else data)

    def log_message(self, *args):
        pass


class Hub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.downloads, self.drops = {}, {}, [], False

    def push(self, files, branch="main"):
        self.branches[branch] = f"{len(self.commits):040x}"
        self.commits[self.branches[branch]] = files

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


@layouts
def test_weights_are_fetched_late_and_then_load_with_no_network(files, hub):
    hub.push(files)
    pretrained = locate("me/model")
    assert hub.downloads == ["config.json"]
    assert_loads(pretrained)
    hub.stop()
    assert_loads(locate("me/model"))
    assert sorted(hub.downloads) == sorted(files)


def test_no_network(hub, monkeypatch):
    hub.push(WHOLE)
    pretrained = locate("me/model")
    hub.stop()
    with pytest.raises(ConnectionError, match=r"model\.safetensors.*Check the.* network"):
        pretrained.stored()
    with pytest.raises(ConnectionError, match=r"config\.json.*Check the.* network"):
        locate("me/other")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match=r"config\.json is not in the cache.*HF_HUB_OFFLINE"):
        locate("me/other")


def test_a_download_that_breaks_off_can_be_repeated(hub):
    hub.push(WHOLE)
    pretrained = locate("me/model")
    hub.drops = True
    with pytest.raises(ConnectionError, match=r"download of model\.safetensors.*try again"):
        pretrained.stored()
    hub.drops = False
    assert_loads(pretrained)


def test_all_files_come_from_one_revision(hub):
    hub.push(CONFIG)
    hub.push(WHOLE, "v1")
    pretrained = locate("me/model", revision="v1")
    hub.push(CONFIG, "v1")
    assert_loads(pretrained)


def test_what_the_hub_refuses(hub):
    hub.push(PICKLED)
    with pytest.raises(FileNotFoundError, match="'me/typo' is neither a folder nor a model"):
        locate("me/typo")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        locate("me/model", revision="v9")
    with pytest.raises(PermissionError, match="is gated"):
        locate("me/gated")
    with pytest.raises(ValueError, match="only pickled weights"):
        locate("me/model").stored()
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "did not accept your token.*HF_TOKEN"),
        (403, "was refused"),
        (429, "too many requests"),
    ],
)
def test_a_refusal_is_not_blamed_on_the_network(status, message, hub):
    with pytest.raises(OSError, match=message):
        locate(f"me/{status}")


def test_an_optional_file_may_be_absent_but_not_unreachable_in_silence(hub):
    hub.push(WHOLE | {"1_Pooling/config.json": b'{"a": 1}'})
    pretrained = locate("me/model")
    assert pretrained.optional("1_Pooling/config.json").values == {"a": 1}
    assert pretrained.optional("generation_config.json").values == {}
    assert_loads(pretrained)
    hub.stop()
    assert pretrained.optional("generation_config.json").values == {}
    with pytest.warns(UserWarning, match="other.json of 'me/model' is not in the cache"):
        assert pretrained.optional("other.json").values == {}
