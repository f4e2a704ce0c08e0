import http.server
import shutil
import socket
import threading

import huggingface_hub
import pytest

from rcnn_cli import progress
from rcnn_cli.files import downloads
from rcnn_cli.files.atomic import atomic_write
from rcnn_cli.files.downloads import fetch
from rcnn_cli.files.paths import cache_folder
from rcnn_cli.messages import InputError, log_to_terminal


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if "absent" in self.path else 200)
            self.send_header("Content-Length", str(len(self.path) + 100 * ("cut" in self.path)))
            self.end_headers()
            self.wfile.write(self.path.encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_download_shows_progress_and_is_made_once_for_each_url(server, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_TO_FIRST_LINE", 0)
    log_to_terminal()
    address, asked = server
    assert [fetch(f"{address}/{folder}/w.pkl").read_text() for folder in "aba"] == ["/a/w.pkl", "/b/w.pkl", "/a/w.pkl"]
    assert len(asked) == 2
    assert "Downloading: 8 of 8 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cut.pkl", "absent.pkl"])
def test_a_failed_download_leaves_nothing(server, name):
    with pytest.raises(InputError, match=name):
        fetch(f"{server[0]}/{name}")
    assert not [path for path in cache_folder().rglob("*") if path.is_file()]


def test_with_no_network_the_message_gives_the_url_and_the_way_round(rcnn, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/model.pth"
        said = rcnn("eval", url, status=2).err
    assert url in said
    assert "give its path" in said


def test_torchvisions_names_stand_for_its_urls(monkeypatch):
    monkeypatch.setattr(downloads, "_from_url", lambda url: url)
    assert fetch("torchvision://fasterrcnn_resnet50_fpn").endswith("/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")
    assert fetch("torchvision://resnet50.IMAGENET1K_V2").endswith("/resnet50-11ad3fa6.pth")
    with pytest.raises(InputError, match="no weights called resnet51"):
        fetch("torchvision://resnet51")


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as partial:
        partial.write_text("new") / 0
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("kept", "old")]


def test_the_address_in_a_config_of_2018_stands_for_todays(monkeypatch):
    monkeypatch.setattr(downloads, "_from_url", lambda url: url)
    old = "https://s3-us-west-2.amazonaws.com/detectron/ImageNetPretrained/MSRA/R-50.pkl"
    assert fetch(old) == "https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/MSRA/R-50.pkl"


def test_an_error_of_the_hubs_http_client_is_a_message(monkeypatch):
    class ProxyError(Exception):
        """As httpx's, which is no OSError."""

    def refuse(*_):
        raise ProxyError("403 Forbidden")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"huggingface\.co/some/model\): 403 Forbidden"):
        fetch("hf://some/model")


def test_our_weights_on_the_hub_are_enough_to_predict_and_fine_tune_from(rcnn, quick, shapes, demo_run, monkeypatch):
    alone = shutil.copy(demo_run / "model_best.safetensors", "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: alone)
    found = rcnn("predict", "hf://someone/shapes", shapes / "images" / "val_001.jpg", "--json").json
    assert found["detections"] > 0
    tuned = rcnn(*quick, "TRAIN.WEIGHTS=hf://someone/shapes", "SOLVER.BASE_LR=1e-5", "--json").json
    assert tuned["metrics"]["bbox"]["AP50"] > 0.5
