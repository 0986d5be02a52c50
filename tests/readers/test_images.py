"""Images in each API's requests, their limits, and their URLs."""

import json
import struct
import zlib
from http.server import BaseHTTPRequestHandler
from random import Random

import pytest

import gencheck
from gencheck.checks.image_probes import scene
from gencheck.model.image_files import UnusableImage, open_image, read_image, url_of
from gencheck.readers.prompts import request_of
from gencheck.records.image import MAX_IMAGE_BYTES, data_url
from rig.loopback import handled_by
from tests import tiny_vision

URL = url_of(scene(Random(0), 60, 60))
BARE = URL.partition(",")[2]
TEXT = {"type": "text", "text": "What is it?"}


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ({"messages": chat({"type": "image_url", "image_url": {"url": URL}}, TEXT)}, 0),
        ({"messages": chat(TEXT, {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}})}, 1),
        ({"input": chat({"type": "input_text", "text": "What is it?"}, {"type": "input_image", "image_url": URL})}, 1),
        (
            {
                "messages": chat(
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BARE}}, TEXT
                )
            },
            0,
        ),
        ({"messages": [{"role": "user", "content": "What is it?", "images": [BARE]}]}, 0),
        ({"prompt": "What is it?", "images": [BARE]}, 0),
    ],
)
def test_each_api_gives_the_same_request(body, place):
    (message,) = request_of({"model": "m", **body}).messages
    assert (message.content, [(image.url, image.place) for image in message.images]) == ("What is it?", [(URL, place)])


def header_of_a_png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: header_of_a_png(8000, 8000), "50 million pixels"),
        (lambda: header_of_a_png(10**5, 10**5), "50 million pixels"),
        (lambda: bytes(MAX_IMAGE_BYTES + 9), "20 MB"),
        (lambda: header_of_a_png(80, 80), "damaged"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0", "is not PNG"),
    ],
)
def test_a_bad_image_is_refused_by_its_size_or_header(tmp_path, content, words):
    (path := tmp_path / "image.png").write_bytes(content())
    for read in (lambda: read_image(str(path)), lambda: open_image(data_url(content()))):
        with pytest.raises(UnusableImage, match=words):
            read()


def test_a_url_in_a_log_is_fetched_only_when_asked(tmp_path):
    asked = []

    class Images(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/a.png" else 404)
            self.end_headers()
            scene(Random(0), 60, 60).save(self.wfile, "png")

        def log_message(self, *_):
            pass

    scene(Random(0), 60, 60).save(local := tmp_path / "local.png")
    with handled_by(Images) as host:
        urls = f"{host}/a.png", f"{host}/gone.png", f"file://{local}", str(local), "data:image/png;base64,AAAA"
        lines = [
            {"messages": chat({"type": "image_url", "image_url": {"url": url}}, TEXT), "output": "A cat."}
            for url in urls
        ]
        (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        run = gencheck.audit(log, model=tiny_vision.folder_of("gemma3"))
        assert (asked, run.verdict, run.coverage.not_judged) == ([], "inconclusive", {"image-url": 4, "bad-image": 1})
        assert "--fetch-images" in run.reason
        run = gencheck.audit(log, model=tiny_vision.folder_of("gemma3"), fetch_images=True, time_budget=0)
    assert (sorted(asked), run.coverage.judged) == (["/a.png", "/gone.png"], 1)
