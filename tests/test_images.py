"""Images, on real llama-server and transformers with tiny models of two families."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from random import Random

import pytest
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import gencheck
from gencheck.checks.image_probes import probes, scene
from gencheck.model.card import read_card
from gencheck.model.image_files import open_image
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.files import load_run
from gencheck.scorers.local import LocalScorer
from rig import image_faults
from rig.ggufs import set_vision_keys
from rig.loopback import proxy
from rig.paths import CONDA_FORGE, llama_cpp_program, require
from rig.servers import llama_server
from tests import tiny_vision
from tests.tiny import problems, reference_of

QWEN, GEMMA = "qwen2_5_vl", "gemma3"
EXIF = ("warning", "image-preprocessing", "orientation")


def as_shipped(family=QWEN, *flags, projector=None, build=None):
    require(llama_cpp_program("llama-server", build))
    files = tiny_vision.gguf_of(family), "--mmproj", projector or tiny_vision.projector_of(family)
    return llama_server(*files, "-c", "4096", "-np", "1", *flags, build=build)


@contextmanager
def serving(family=QWEN, *flags, projector=None, most_tokens=1024):
    """Build 9222 pads Qwen's images to whole patches, so a proxy hands it images that need no padding."""

    def stretched(image):
        size = smart_resize(*image.size[::-1], 28, 8 * 28**2, most_tokens * 28**2)[::-1]
        return Image.merge(image.mode, [band.resize(size) for band in image.split()])

    with as_shipped(family, *flags, projector=projector) as url, ExitStack() as stack:
        pads = family == QWEN and llama_cpp_program("llama-server") == llama_cpp_program("llama-server", CONDA_FORGE)
        yield stack.enter_context(proxy(url, image_faults.editing(stretched))) if pads else url


@pytest.fixture(scope="module")
def server():
    with serving() as url:
        yield url


def check(target, family=QWEN, **options):
    return gencheck.run(target, tiny_vision.folder_of(family), **{"only": "images", "depth": "quick"} | options)


def said(run):
    return [(f.severity, f.id, f.params.get("kind")) for f in run.findings if f.severity != "info"]


def errors(run):
    return [each[1:] for each in said(run) if each[0] == "error"]


@pytest.fixture
def photo(tmp_path):
    scene(Random(5), 200, 150).save(path := tmp_path / "photo.png")
    return path


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2))])
def test_sound_llama_server_passes_and_only_its_exif_handling_is_noted(server, seed):
    run = check(server, seed=seed)
    assert (run.verdict, said(run)) == ("pass", [EXIF])
    assert run.coverage.groups["images"].judged == 8


@pytest.mark.long
def test_transformers_passes_with_no_warning():
    run = check(f"transformers:{tiny_vision.folder_of(GEMMA)}", GEMMA)
    assert (run.verdict, said(run)) == ("pass", [])
    assert run.coverage.groups["images"].judged == 7


@pytest.mark.long
def test_llama_server_pads_an_image_that_gemma_stretches():
    with serving(GEMMA) as url:
        run = check(url, GEMMA)
    assert errors(run) == [("image-preprocessing", "size")]
    assert "padded to a square with black" in run.findings[0].summary
    assert "\n\n<start_of_image>" in run.finding("chat-template").evidence.prompts.expected


def test_the_black_bars_of_build_9222_are_a_warning():
    with as_shipped(build=CONDA_FORGE) as url:
        run = check(url)
    assert (errors(run), said(run)[:2]) == ([], [("warning", "image-preprocessing", "size"), EXIF])
    assert "black bars" in run.findings[0].summary


def on_black(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (image_faults.swap_channels, ("image-preprocessing", "channel order")),
        (image_faults.editing(ImageOps.flip), ("image-preprocessing", "orientation")),
        (image_faults.editing(on_black), ("image-preprocessing", "alpha")),
        (image_faults.reverse_images, ("image-preprocessing", "order")),
        (image_faults.drop_images, ("image-ignored", "dropped")),
        (image_faults.repeating_the_last_image(), ("image-ignored", "stale")),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
@pytest.mark.parametrize("is_hidden", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_faulty_proxy_is_named(server, change, expected, is_hidden):
    with proxy(server, change, hides_the_engine=is_hidden) as url:
        run = check(url, precision="fp16" if is_hidden else None)
    assert errors(run) == [expected]
    assert next(c.status for c in run.checks if c.name == "images") == "fail"


@pytest.mark.slow
def test_a_fault_in_the_text_and_one_in_the_image_are_both_named():
    with serving(QWEN, "--rope-freq-base", "20000") as engine, proxy(engine, image_faults.swap_channels) as url:
        assert sorted(errors(check(url))) == [("image-preprocessing", "channel order"), ("rope-base", None)]


def test_a_cause_is_named_though_another_fault_spoils_the_images_that_should_confirm_it(server):
    small = open_image(*probes(Random(0))["tiny"].images).size
    change = image_faults.editing(lambda image: ImageOps.grayscale(image) if image.size == small else image)
    with proxy(server, change) as url:
        run = check(url)
    assert said(run) == [("error", "image-preprocessing", "channel order"), EXIF]


@pytest.mark.slow
def test_a_fault_of_every_image_is_named_though_some_have_a_second(tmp_path):
    """llama-server treats EXIF and transparency in its own way, so those images are the worst."""
    set_vision_keys(projector := shutil.copy(tiny_vision.projector_of(QWEN), tmp_path), image_mean=[0.27] * 3)
    with serving(projector=projector) as url:
        run = check(url)
    assert errors(run) == [("image-preprocessing", "normalisation")]
    assert run.findings[0].params["value"] == pytest.approx([0.27] * 3, abs=0.04)


@pytest.mark.long
def test_an_image_from_before_the_run_is_told_by_equal_replies(server):
    (stuck,) = probes(Random(99))["wide"].images
    with proxy(server, image_faults.editing(lambda _: open_image(stuck))) as url:
        assert errors(check(url)) == [("image-ignored", "stale")]


@pytest.mark.long
def test_a_fault_that_no_candidate_has_is_unexplained_and_does_not_pass(server):
    with proxy(server, image_faults.editing(lambda image: ImageOps.solarize(image.convert("RGB")))) as url:
        run = check(url)
    assert run.verdict != "pass"
    assert "prompts with images" in run.finding("unexplained").summary
    assert not [finding for finding in run.findings if finding.is_cause and finding.severity == "error"]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        pytest.param("image_mean", [0.3] * 3, marks=pytest.mark.long),
        pytest.param("image_std", [0.41] * 3, marks=pytest.mark.slow),
        pytest.param("image_mean", [0.6, 0.45, 0.25], marks=pytest.mark.long),
    ],
)
def test_a_changed_projector_is_named_with_its_values(tmp_path, key, values):
    set_vision_keys(projector := shutil.copy(tiny_vision.projector_of(QWEN), tmp_path), **{key: values})
    with serving(projector=projector) as url:
        run = check(url, html=tmp_path / "report.html")
    assert errors(run) == [("image-preprocessing", "normalisation")]
    found = run.findings[0]
    assert (found.params["field"], found.params["value"]) == (key, pytest.approx(values, abs=0.04))
    assert f"clip.vision.{key}" in found.fix
    assert found.evidence.images.sent != found.evidence.images.seen
    assert all(url in (tmp_path / "report.html").read_text() for url in found.evidence.images.seen)


@pytest.mark.long
def test_a_token_limit_that_the_operator_set_is_a_warning():
    with serving(QWEN, "--image-max-tokens", "40", most_tokens=40) as url:
        run = check(url)
    assert run.verdict == "pass"
    assert [f.blame for f in run.findings if f.params.get("kind") == "size"] == ["settings"]


def test_an_engine_without_its_projector_cannot_pass_the_check_that_was_asked_for(photo):
    with llama_server(tiny_vision.gguf_of(QWEN), "-c", "2048") as url:
        run = check(url)
        with proxy(url, hides_the_engine=True) as hidden:
            behind_a_gateway = check(hidden)
        with pytest.raises(gencheck.GencheckError, match="--mmproj"):
            check(url, image=photo)
    assert run.verdict == behind_a_gateway.verdict == "inconclusive"
    assert "--mmproj" in run.reason
    assert "refuses images" in behind_a_gateway.reason


def test_your_own_image_is_judged_and_saved_once(server, photo, tmp_path):
    run = check(server, only=None, image=photo, repeat=3, out=(out := tmp_path / "run.json"))
    assert (run.verdict, run.format, run.coverage.groups["own prompts"].judged) == ("pass", 3, 3)
    assert out.read_text().count(run.exchanges[0].request.images[0].partition(",")[2]) == 1
    assert load_run(out).exchanges[0].request == run.exchanges[0].request
    assert gencheck.audit(out, model=tiny_vision.folder_of(QWEN)).verdict == "pass"


@pytest.mark.long
def test_a_cause_found_on_your_own_image_is_confirmed_on_probes(server, photo, tmp_path):
    with proxy(server, image_faults.swap_channels) as url:
        outputs = {kind: tmp_path / kind for kind in ("out", "html", "markdown")}
        run = check(url, only=None, image=photo, redact=True, **outputs)
    assert errors(run) == [("image-preprocessing", "channel order")]
    own, found = next(exchange for exchange in run.exchanges if exchange.is_own), run.findings[0]
    private = [own.request.images[0], *found.evidence.images.sent * (found.example == own.id)]
    assert not any(url.partition(",")[2] in path.read_text() for url in private for path in outputs.values())


@pytest.mark.long
def test_a_sampled_reply_to_your_own_image_does_not_pass_on_its_own(server, photo):
    with proxy(server, image_faults.swap_channels) as url:
        assert errors(check(url, only=None, image=photo, prompt="What?", max_tokens=8)) == [
            ("image-preprocessing", "channel order")
        ]


def log_of(run, path, names):
    kept = [exchange for exchange in run.exchanges if exchange.probe in names and exchange.notes["round"] == 0]
    lines = [{"request": e.reply.call.body, "response": {"choices": [_choice(e.reply)]}} for e in kept]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def _choice(reply):
    tops = [[{"token": text, "logprob": value} for text, value in entry.best] for entry in reply.logprobs]
    entries = [{"token": e.text, "logprob": e.logprob, "top_logprobs": top} for e, top in zip(reply.logprobs, tops)]  # noqa: B905
    return {"message": {"role": "assistant", "content": reply.text}, "logprobs": {"content": entries}}


@pytest.mark.slow
def test_a_saved_log_with_images_is_judged(server, tmp_path):
    model, plain = tiny_vision.folder_of(QWEN), ("wide", "tall", "tiny", "two images")
    with proxy(server, image_faults.swap_channels) as url:
        sound, broken = check(server), check(url)
    assert gencheck.audit(log_of(sound, tmp_path / "a.jsonl", plain), model=model, precision="fp16").verdict == "pass"
    run = gencheck.audit(log_of(broken, tmp_path / "b.jsonl", plain), model=model, precision="fp16")
    assert errors(run) == [("image-preprocessing", "channel order")]
    log = log_of(sound, tmp_path / "c.jsonl", ("wide", "tiny", "turned by EXIF"))
    alone = gencheck.audit(log, model=model, precision="fp16")
    assert (alone.verdict, problems(alone)) == ("inconclusive", [])
    assert "EXIF" in alone.reason


@pytest.mark.parametrize("family", [QWEN, GEMMA])
def test_the_tower_runs_once_for_each_image_and_gives_what_a_plain_pass_gives(family):
    def scores(reference, requests):
        exchanges = [Exchange(id="1", request=each, reply=Reply(token_ids=[1000, 1001])) for each in requests]
        return LocalScorer(reference, Listener()).score(exchanges)

    requests, reference = list(probes(Random(0)).values()), reference_of(tiny_vision.folder_of(family))
    *_, two_images = scores(reference, requests)
    assert reference.tower.passes == 4
    for options in ({}, {"weights": str(tiny_vision.gguf_of(family))}):
        (fresh,) = scores(reference_of(tiny_vision.folder_of(family), **options), requests[-1:])
        assert fresh.top_logits == pytest.approx(two_images.top_logits, abs=2e-3)


def test_a_model_that_takes_no_images_is_refused_an_image(healthy, tiny, photo, command):
    assert read_card(tiny).processor is None
    status, _, error = command("run", healthy, "--model", tiny, "--image", photo)
    assert (status, "takes no images" in error or "no image processor" in error) == (2, True)


@pytest.mark.slow
def test_a_run_without_images_loads_nothing_for_them(server):
    code = (
        "import sys, gencheck; from gencheck.judging.loading import _kept\n"
        "assert gencheck.run(*sys.argv[1:], depth='quick').verdict == 'pass'; (reference,) = _kept.values()\n"
        "print(reference.tower.passes, [n for n in sys.modules if 'image_edits' in n or 'processing_qwen' in n])"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code, server, tiny_vision.folder_of(QWEN)], capture_output=True, text=True
    )
    assert ran.stdout.strip() == "0 []", ran.stderr
