"""Named datasets. Every download goes to a loopback server, and every dataset except the shipped MNIST is synthetic."""

import base64
import contextlib
import functools
import gzip
import hashlib
import io
import json
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

import mlcli
from mlcli.data.datasets import DATASET_NAMES, catalog, download, locate_dataset, storage
from mlcli.data.datasets.catalog import DatasetFile, NamedDataset
from mlcli.errors import InputError
from mlcli.utils import resources

REAL_CATALOG = catalog.DATASETS

IMAGES_NAME = "train-images-idx3-ubyte.gz"
LABELS_NAME = "train-labels-idx1-ubyte.gz"
RAW_CONTENTS = {IMAGES_NAME: b"images" * 50, LABELS_NAME: b"labels" * 50}
GZIP_CONTENTS = {name: gzip.compress(content, mtime=0) for name, content in RAW_CONTENTS.items()}
DATASET_DIRECTORY = Path("root/toy")
MAX_FILE_BYTES = 1000
INVALID_RESPONSES = {"html": b"<html>Sign in", "corrupt": b"?", "oversized": bytes(5 * MAX_FILE_BYTES)}


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


TOY_FILES = tuple(
    DatasetFile(name, MAX_FILE_BYTES, compute_sha256(GZIP_CONTENTS[name]), compute_sha256(RAW_CONTENTS[name]))
    for name in RAW_CONTENTS
)


def create_archive(members, archive_format="gz"):
    """`archive_format` is "zip", or the compression of a tar archive, which may be empty."""
    buffer = io.BytesIO()
    if archive_format == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{archive_format}") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_files(directory, contents):
    for name, content in contents.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_stored_files():
    """Return the decompressed content of each file in the toy dataset's directory."""
    return {path.name: gzip.decompress(path.read_bytes()) for path in DATASET_DIRECTORY.glob("*")}


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves `server.files` at /MODE/.../NAME, where MODE may select a failure."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        _, mode, *_, name = self.path.split("/")
        self.server.authorization = self.headers["Authorization"]
        is_first_request = self.server.requested_paths.count(self.path) == 1
        if mode == "unavailable" or (mode == "busy" and is_first_request):
            self.send_error(503)
        elif mode == "disconnected-once" and is_first_request:
            self.close_connection = True
        elif mode == "timeout":
            self.server.shutdown_event.wait()
        elif mode == "missing" or name not in self.server.files:
            self.send_error(404)
        else:
            content = INVALID_RESPONSES.get(mode, self.server.files[name])
            self.send_response(200)
            if mode == "compressed":
                content = gzip.compress(content)
            if mode in ("compressed", "declared-gzip"):
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            is_truncated = mode == "truncated" or (mode == "truncated-once" and is_first_request)
            self.wfile.write(content[:10] if is_truncated else content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_mirror(tls_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.files = dict(GZIP_CONTENTS)
        server.requested_paths = []
        server.shutdown_event = threading.Event()
        server.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()


@pytest.fixture
def server():
    with serve_mirror() as server:
        yield server


@pytest.fixture(autouse=True)
def register_toy_dataset(server, tmp_path, monkeypatch):
    """Replace the catalog with the dataset `toy`. Return a function that redefines it, with one mirror per mode."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLCLI_DATA", str(DATASET_DIRECTORY.parent))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MLCLI_MIRROR", raising=False)
    monkeypatch.setattr(download, "RETRY_BACKOFF_SECONDS", 0)

    def register(*mirror_modes, files=TOY_FILES, archive=None):
        mirrors = tuple(f"{server.url}/{mode}/" for mode in mirror_modes)
        dataset = NamedDataset("toy", "A toy", "Nobody", "MIT", mirrors, files, archive, "Or ask a colleague.")
        monkeypatch.setattr(catalog, "DATASETS", {"toy": dataset})

    register("ok")
    return register


@pytest.fixture
def run_data_command(run_cli):
    return functools.partial(run_cli, "data")


def test_catalog_lists_the_documented_datasets():
    assert DATASET_NAMES == ("mnist", "fashion-mnist", "kmnist", "cifar10", "tang")
    tang_names = [file.name for file in REAL_CATALOG["tang"].files]
    assert tang_names == [f"poet.tang.{offset}.json" for offset in range(0, 58000, 1000)]


def test_shipped_mnist_matches_its_checksums():
    assert storage.list_missing_or_corrupt_files(REAL_CATALOG["mnist"], resources.DATASET_DIRECTORY / "mnist") == []


def test_present_dataset_does_not_import_the_downloader(server, monkeypatch):
    monkeypatch.setenv("MLCLI_MIRROR", server.url)
    monkeypatch.setenv("PYTHONPATH", str(Path(mlcli.__file__).parents[1]))
    script = "import sys, mlcli.data.datasets as d; print(d.locate_dataset('mnist')); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    directory, module_names = process.stdout.splitlines()
    assert Path(directory) == resources.DATASET_DIRECTORY / "mnist"
    assert {"tqdm", "requests"}.isdisjoint(module_names.split())


def test_idx_files_with_nonstandard_names_count_as_present(server):
    write_files(DATASET_DIRECTORY, {"train-images.idx3-ubyte": b"custom", "Training_labels (1).gz": b"custom"})
    assert locate_dataset("toy") == DATASET_DIRECTORY.absolute()
    assert server.requested_paths == []


def test_dataset_is_downloaded_only_once(server):
    assert locate_dataset("toy") == DATASET_DIRECTORY.absolute()
    assert locate_dataset("Toy") == DATASET_DIRECTORY.absolute()
    assert read_stored_files() == RAW_CONTENTS
    assert len(server.requested_paths) == 2


@pytest.mark.parametrize(
    ("mode", "expected_reason"),
    [
        ("truncated", "response is truncated"),
        ("html", "web page"),
        ("corrupt", "checksum mismatch"),
        ("oversized", "exceeds 1,000 bytes"),
        ("missing", "HTTP status 404"),
        ("unavailable", "503"),
    ],
)
def test_invalid_response_is_discarded_and_the_next_mirror_is_tried(
    mode, expected_reason, register_toy_dataset, server
):
    register_toy_dataset(mode)
    with pytest.raises(InputError) as error:
        locate_dataset("toy")
    for expected_text in (expected_reason, IMAGES_NAME, server.url, "ask a colleague", "data add toy PATH"):
        assert expected_text in str(error.value)
    assert read_stored_files() == {}

    register_toy_dataset(mode, "ok")
    locate_dataset("toy")
    assert read_stored_files() == RAW_CONTENTS


def test_unresponsive_mirror_gets_only_one_request(register_toy_dataset, server, monkeypatch):
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.5)
    register_toy_dataset("timeout", "ok")
    locate_dataset("toy")
    assert server.requested_paths == [f"/timeout/{IMAGES_NAME}", f"/ok/{IMAGES_NAME}", f"/ok/{LABELS_NAME}"]


def test_transient_status_is_retried(register_toy_dataset, server):
    register_toy_dataset("busy")
    locate_dataset("toy")
    assert read_stored_files() == RAW_CONTENTS
    assert len(server.requested_paths) == 4


@pytest.mark.parametrize("mode", ["compressed", "declared-gzip"])
def test_gzip_content_encoding_is_accepted(mode, register_toy_dataset):
    files = tuple(DatasetFile(file.name, file.max_bytes, file.sha256) for file in TOY_FILES)
    register_toy_dataset(mode, files=files)
    assert {path.name: path.read_bytes() for path in locate_dataset("toy").iterdir()} == GZIP_CONTENTS


def test_tls_error_names_its_cause_and_the_hint_resolves_it(run_data_command, server, monkeypatch):
    authority = trustme.CA()
    tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    with serve_mirror(tls_context) as tls_server:
        message = run_data_command("fetch", "toy", "--mirror", tls_server.url, status=2).err
        assert "TLS certificate verification failed: unable to get local issuer certificate" in message
        assert "REQUESTS_CA_BUNDLE" in message

        https_url_of_http_server = server.url.replace("http", "https")
        assert "TLS error" in run_data_command("fetch", "toy", "--mirror", https_url_of_http_server, status=2).err

        authority.cert_pem.write_to_path("authority.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "authority.pem")
        run_data_command("fetch", "toy", "--mirror", tls_server.url)
    assert read_stored_files() == RAW_CONTENTS


@pytest.mark.parametrize("mode", ["disconnected-once", "truncated-once"])
def test_broken_connection_is_retried(mode, register_toy_dataset, run_data_command):
    register_toy_dataset(mode)
    run_data_command("fetch", "toy")
    assert read_stored_files() == RAW_CONTENTS


def test_mirror_with_a_query_is_rejected_without_printing_it(run_data_command, server):
    stderr = run_data_command("fetch", "toy", "--mirror", f"{server.url}/ok?token=secret", status=2).err
    assert "must not contain ?" in stderr
    assert "secret" not in stderr


def test_refused_connection_is_named(run_data_command):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        assert "refused" in run_data_command("fetch", "toy", "--mirror", mirror, status=2).err


def test_mirror_credentials_are_sent_but_not_printed(run_data_command, server):
    output = run_data_command("fetch", "toy", "--mirror", server.url.replace("//", "//ann:hunter%2F@2@"))
    assert server.authorization == "Basic " + base64.b64encode(b"ann:hunter/@2").decode()
    assert server.url in output.err
    assert "hunter" not in output.err + output.out


@pytest.mark.parametrize(
    "template",
    [
        "http://ann:hunter2@{}/missing",
        "http://ann:hunter2@{}/unavailable",
        "http://hunter2@{}/corrupt",
        "https://ann:hunter2@{}",
        "http://ann:hunter/hunter@{}",
        "http://ann:hunter#hunter@{}",
        "http://ann:[hunter]@{}",
        "ftp://ann:hunter2@{}",
        "ann:hunter2@{}",
    ],
)
def test_error_message_omits_the_mirror_password(template, run_data_command, server, monkeypatch):
    address = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("MLCLI_MIRROR", template.format(address))
    message = run_data_command("fetch", "toy", status=2).err
    assert address in message
    assert "hunter" not in message


@pytest.fixture
def user_roots(tmp_path, monkeypatch):
    """The default dataset roots in the user's cache directory and in the user's data directory."""
    monkeypatch.delenv("MLCLI_DATA")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "share" / name)
    return tmp_path / "cache/mlcli/datasets", tmp_path / "share/mlcli/datasets"


def test_added_dataset_is_stored_in_the_data_directory(user_roots, run_data_command):
    _, data_root = user_roots
    write_files("source", GZIP_CONTENTS)
    run_data_command("add", "toy", "source")
    assert locate_dataset("toy") == data_root / "toy"
    assert not Path("cache").exists()


def test_cached_datasets_are_moved_without_overwriting(user_roots, run_data_command, server):
    cache_root, data_root = user_roots
    write_files(cache_root / "toy", GZIP_CONTENTS | {"notes/source.txt": b"notes"})
    write_files(data_root / "toy", {LABELS_NAME: b"newer"})
    assert "Moved" in run_data_command("list").err
    assert [path.readlink() for path in cache_root.iterdir()] == [data_root / "toy"]
    assert "Moved" not in run_data_command("list").err

    shutil.rmtree("cache")
    contents = {path.name: path.read_bytes() for path in locate_dataset("toy").rglob("*") if path.is_file()}
    assert contents == {
        IMAGES_NAME: GZIP_CONTENTS[IMAGES_NAME],
        LABELS_NAME: b"newer",
        f".{LABELS_NAME}.old": GZIP_CONTENTS[LABELS_NAME],
        "source.txt": b"notes",
    }
    assert server.requested_paths == []


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks require a privilege")
def test_linked_dataset_keeps_its_target_when_moved(user_roots):
    cache_root, data_root = user_roots
    write_files("disk", GZIP_CONTENTS)
    cache_root.mkdir(parents=True)
    (cache_root / "toy").symlink_to("../../../disk")
    assert locate_dataset("toy") == data_root / "toy"
    assert (data_root / "toy").samefile("disk")
    assert len(list(Path("disk").iterdir())) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks require a privilege")
def test_cached_dataset_that_the_data_directory_links_to_is_kept(user_roots):
    cache_root, data_root = user_roots
    write_files(cache_root / "toy", GZIP_CONTENTS)
    data_root.mkdir(parents=True)
    (data_root / "toy").symlink_to(cache_root / "toy")
    assert {path.name: path.read_bytes() for path in locate_dataset("toy").iterdir()} == GZIP_CONTENTS


def test_cached_dataset_stays_usable_if_it_cannot_be_moved(user_roots, log_records):
    cache_root, _ = user_roots
    write_files(cache_root / "toy", GZIP_CONTENTS)
    Path("share").write_text("not a directory")
    assert locate_dataset("toy") == cache_root / "toy"
    assert "Cannot move" in log_records.text


def test_interrupted_download_resumes_with_the_missing_file(server, monkeypatch):
    def interrupt_second_download(_descriptor):
        if len(server.requested_paths) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt_second_download)
    with pytest.raises(KeyboardInterrupt):
        locate_dataset("toy")
    assert list(read_stored_files()) == [IMAGES_NAME]

    locate_dataset("toy")
    assert read_stored_files() == RAW_CONTENTS
    assert server.requested_paths[2:] == [f"/ok/{LABELS_NAME}"]


def test_explicit_mirror_replaces_the_catalog_mirrors(run_data_command, server, monkeypatch):
    monkeypatch.setenv("MLCLI_MIRROR", f"{server.url}/missing")
    run_data_command("fetch", "toy", status=2)

    server.files = dict(RAW_CONTENTS)  # verified by their uncompressed checksums
    output = run_data_command("fetch", "toy", "--mirror", f"{server.url}/custom/", "--json")
    assert server.requested_paths == [f"/{mode}/toy/{name}" for mode in ("missing", "custom") for name in RAW_CONTENTS]
    assert json.loads(output.out)["new_files"] == list(RAW_CONTENTS)
    assert read_stored_files() == RAW_CONTENTS
    assert output.err.startswith("Downloading toy")
    assert "\r" not in output.err


def test_progress_bar_is_shown_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    locate_dataset("toy")
    assert f"\r{IMAGES_NAME} (2 remaining)" in capsys.readouterr().err


def test_fetch_replaces_only_corrupt_files(run_data_command, server):
    write_files(DATASET_DIRECTORY, GZIP_CONTENTS | {LABELS_NAME: GZIP_CONTENTS[LABELS_NAME][:-3]})
    assert "1 new file" in run_data_command("fetch", "toy").out
    assert json.loads(run_data_command("fetch", "toy", "--json").out)["new_files"] == []
    assert read_stored_files() == RAW_CONTENTS
    assert server.requested_paths == [f"/ok/{LABELS_NAME}"]


def test_only_missing_files_are_extracted_from_a_downloaded_archive(register_toy_dataset, server, run_data_command):
    archive = create_archive({"toy/a.bin": b"aaaa", "toy/b.bin": b"bbbb", "toy/readme": b"read"})
    server.files["toy.tar.gz"] = archive
    archive_file = DatasetFile("toy.tar.gz", MAX_FILE_BYTES, compute_sha256(archive))
    register_toy_dataset("ok", files=(DatasetFile("a.bin", 4), DatasetFile("b.bin", 4)), archive=archive_file)

    write_files("source", {"a.bin": b"AAAA", "b.bin": b"BB"})
    assert "still lacks b.bin" in run_data_command("add", "toy", "source", status=2).err
    stored_contents = {path.name: path.read_bytes() for path in locate_dataset("toy").iterdir()}
    assert stored_contents == {"a.bin": b"AAAA", "b.bin": b"bbbb"}


@pytest.mark.parametrize("archive_format", ["", "gz", "xz", "bz2", "zip"])
@pytest.mark.parametrize("source", ["source", "source/archive"])
def test_add_identifies_members_by_checksum(archive_format, source, run_data_command):
    members = {
        f"a/{IMAGES_NAME}": b"wrong",
        "b/renamed": gzip.compress(RAW_CONTENTS[IMAGES_NAME], compresslevel=1),
        f"c/{IMAGES_NAME}": b"wrong",
        "d": RAW_CONTENTS[LABELS_NAME],
    }
    write_files("source", {"archive": create_archive(members, archive_format), "LICENSE": b"MIT"})
    assert json.loads(run_data_command("add", "toy", source, "--json").out)["present"]
    assert read_stored_files() == RAW_CONTENTS


def test_add_keeps_the_files_of_an_incomplete_source(run_data_command):
    write_files("source", GZIP_CONTENTS)
    assert f"still lacks {LABELS_NAME}" in run_data_command("add", "toy", f"source/{IMAGES_NAME}", status=2).err
    write_files("source", {IMAGES_NAME: b"corrupt"})
    run_data_command("add", "toy", "source")
    assert json.loads(run_data_command("add", "toy", "source", "--json").out)["new_files"] == []
    assert read_stored_files() == RAW_CONTENTS


@pytest.mark.parametrize("archive_format", ["gz", "zip"])
@pytest.mark.parametrize("member_path", ["../x", "a/../../x", "/x", "..\\x"])
def test_archive_with_an_escaping_path_is_rejected(archive_format, member_path, run_data_command):
    write_files("source", {"archive": create_archive(GZIP_CONTENTS | {member_path: b"x"}, archive_format)})
    assert "archive: The archive is unsafe" in run_data_command("add", "toy", "source/archive", status=2).err
    assert "Skipped" in run_data_command("add", "toy", "source", status=2).err
    assert [path.name for path in Path().iterdir()] == ["source"]


@pytest.mark.parametrize("archive_format", ["gz", "zip"])
def test_oversized_member_is_skipped(archive_format, register_toy_dataset, run_data_command):
    content = bytes(MAX_FILE_BYTES + 1)
    register_toy_dataset("ok", files=(DatasetFile("large", MAX_FILE_BYTES, compute_sha256(content)),))
    write_files(".", {"archive": create_archive({"large": content}, archive_format)})
    assert "contains no intact copy" in run_data_command("add", "toy", "archive", status=2).err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["fetch", "toi"], "Did you mean 'toy'"),
        (["fetch", "toy", "--mirror", "directory"], "must start with http"),
        (["add", "toy", "nowhere"], "nowhere does not exist"),
        (["add", "toy", "no_trailer.tgz"], "no_trailer.tgz: The archive cannot be read"),
        (["add", "toy", "header_only.tgz"], "contains no intact copy"),
    ],
)
def test_invalid_input_exits_with_status_2(arguments, expected_message, run_data_command):
    archive = create_archive(GZIP_CONTENTS)
    write_files(".", {"no_trailer.tgz": archive[:-4], "header_only.tgz": archive[:20]})
    output = run_data_command(*arguments, status=2)
    assert expected_message in output.err
    assert output.out == ""
    assert read_stored_files() == {}


def test_list_reports_whether_a_dataset_is_present(run_data_command):
    listing = run_data_command("list").out
    assert "toy" in listing
    assert "Nobody; MIT" in listing
    (entry,) = json.loads(run_data_command("list", "--json").out)["datasets"]
    assert not entry["present"]

    write_files(DATASET_DIRECTORY, GZIP_CONTENTS)
    (entry,) = json.loads(run_data_command("list", "--json").out)["datasets"]
    assert entry["present"]
    assert entry["folder"] == str(DATASET_DIRECTORY.absolute())
