"""The page in Chromium. With GPT2_JAX_SCREENSHOTS set to a folder, pictures of it go there."""

import os
import shutil
from pathlib import Path

import pytest

from gpt2_jax.weights.task import TaskRecord
from tests import heads, support
from tests.serving.servers import serving, slowed, wait_for

pytestmark = pytest.mark.slow

MARKUP = "<script>hacked=1</script><img src=x>"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
WIDE, NARROW = {"width": 1100, "height": 720}, {"width": 340, "height": 700}


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        support.skip("Chromium is not on the PATH (apt-get install chromium)")
    support.oracle("playwright")
    from playwright.sync_api import sync_playwright

    flags = [*OFFLINE, "--disable-gpu", "--disable-quic", "--no-first-run"]
    with sync_playwright() as own, own.chromium.launch(executable_path=program, args=flags) as one:
        yield one


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab, request):
    """Afterwards: no script failed or was injected, no other host was asked, and a phone fits."""
    errors, asked = [], []
    listeners = {"pageerror": lambda e: errors.append(e), "request": lambda r: asked.append(r.url)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors and asked and all(url.startswith(tab.url) for url in asked)
    assert tab.evaluate("window.hacked") is None and not tab.locator("main :is(script,img)").count()
    for size in (NARROW, WIDE):
        tab.set_viewport_size(size)
        assert tab.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if folder := os.environ.get("GPT2_JAX_SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{request.node.name}-{size['width']}.png"))


def finished(page, selector="#result"):
    page.wait_for_selector("#work[aria-busy=false] #status:not(:empty)", state="attached")
    return page.locator(selector).last.text_content()


def settings(page, seed, tokens=20):
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label("Max tokens").fill(str(tokens))


def test_writing_streams_stops_and_retries(page, talker, monkeypatch):
    page.goto(talker.url)
    page.get_by_role("button", name="Write").click()
    settings(page, 5)
    page.get_by_label("Your text").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    assert [finished(page)] == talker.model.generate(MARKUP, raw=True, seed=5, max_new_tokens=20)

    with monkeypatch.context() as patch:
        drawn = slowed(talker, patch)
        settings(page, 5, 4096)
        page.get_by_label("Top k").fill("1")  # this model's likeliest token is never the end
        page.get_by_role("button", name="Retry").click()
        page.wait_for_selector("#work[aria-busy=true] .drawn:not(:empty)", state="attached")
        page.keyboard.press("Enter")  # the focus has moved to Stop
        assert len(finished(page)) > len(MARKUP) and page.inner_text("#status") == "Stopped"
        wait_for(talker.is_idle)
        assert not any(piece.last for piece in drawn)

    settings(page, 6, 3)
    page.get_by_role("button", name="Retry").click()
    (expected,) = talker.model.generate(MARKUP, raw=True, top_k=1, max_new_tokens=3)
    assert finished(page) == expected
    page.get_by_role("button", name="Keep").click()
    assert page.get_by_label("Your text").input_value() == expected


def test_a_chat_by_keyboard(page, talker):
    page.goto(talker.url)
    settings(page, 2, 4)
    page.get_by_label("Persona").fill("Cat")
    page.get_by_label("Message").focus()
    turns = []
    for message in ("Hi", "So?", MARKUP):
        page.keyboard.insert_text(message)
        page.keyboard.press("Enter")
        turns += [message, talker.model.reply([*turns, message], "Cat", seed=2, max_new_tokens=4)]
        assert finished(page, ".assistant") == turns[-1]
    page.keyboard.insert_text("x" * 99)
    page.keyboard.press("Enter")
    assert "Shorten it" in finished(page, "#error")
    assert page.locator("#turns li").all_text_contents() == turns
    assert page.get_by_label("Message").input_value() == "x" * 99


def test_a_template_behind_a_key(page, quoter):
    page.goto(quoter.url)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    page.get_by_text("missing or wrong").wait_for()
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    settings(page, 1)
    page.get_by_label("author").fill(MARKUP)
    page.get_by_label("topic").fill("cats")
    page.get_by_role("button", name="Answer").click()
    options = {"seed": 1, "max_new_tokens": 20, "include_prompt": False}
    assert finished(page) == quoter.model.generate(f"{MARKUP} on cats:", **options)[0].lstrip()


def test_another_site_s_page_cannot_call_the_server(tab, talker, small, monkeypatch):
    """The other site is a second server of this test, whose JSON is shown as a page."""
    drawn = slowed(talker, monkeypatch)
    with serving(small.model) as other, tab.context.browser.new_context(bypass_csp=True) as own:
        page = own.new_page()
        page.goto(f"{other.url}/health")
        with page.expect_response(f"{talker.url}/v1/completions") as answered:
            call = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(String)"
            page.evaluate(call, f"{talker.url}/v1/completions")
        assert answered.value.status == 403 and not drawn


def predicted(page, server, **row):
    """Fills the form with `row` and runs it. Returns what the library predicts for the same."""
    page.goto(server.url)
    for name, value in row.items():
        box = page.locator("#predict").get_by_label(name)
        box.fill(value if isinstance(value, str) else "\n".join(value))
    page.get_by_role("button", name="Predict").click()
    finished(page)
    assert not page.text_content("#error")
    return server.model.predict([row])[0]


def test_labels_with_their_probabilities(page, tmp_path):
    task = TaskRecord("classify", (MARKUP, "other", "third"), template="{premise} / {claim}")
    with serving(heads.saved(tmp_path, task)) as server:
        row = {"premise": MARKUP, "claim": "A cat."}
        assert predicted(page, server, **row) == page.text_content(".verdict")
        shares = zip(server.model.predict_proba([row])[0], task.labels, strict=True)
    expected = [x for share, label in sorted(shares)[::-1] for x in (label, f"{share:.1%}")]
    assert page.locator(".chances span").all_text_contents() == expected


def test_spans_are_marked_in_the_text(page, tmp_path):
    task, text = (
        TaskRecord("tag", ("O", f"B-{MARKUP}", f"I-{MARKUP}")),
        "🌍 é <script> the cat sat on it",
    )
    with serving(heads.saved(tmp_path, task)) as server:
        spans = predicted(page, server, text=text)
    marked = page.locator("mark").all_text_contents()
    assert spans and marked == [span["text"] + MARKUP for span in spans]
    assert page.text_content(".tagged").replace(MARKUP, "") == text


def test_several_labels(page, tmp_path):
    with serving(heads.saved(tmp_path, TaskRecord("multilabel", (MARKUP, "b", "c")))) as server:
        found = predicted(page, server, text=MARKUP)
    assert page.text_content(".verdict") == (", ".join(found) or "No label")
    assert sorted(page.locator(".label").all_text_contents()) == [MARKUP, "b", "c"]


def test_a_score(page, tmp_path):
    with serving(heads.saved(tmp_path, TaskRecord("regress", mean=3.0))) as server:
        found = predicted(page, server, text=MARKUP)
    assert float(page.text_content(".verdict")) == pytest.approx(found, rel=1e-3)


def test_a_choice(page, tmp_path):
    with serving(heads.saved(tmp_path, TaskRecord("choose"))) as server:
        found = predicted(page, server, text="Hi", candidates=["Yes.", MARKUP])
    ranked = page.locator(".label").all_text_contents()
    assert page.text_content(".verdict") == ["Yes.", MARKUP][found] == ranked[0] != ranked[1]
