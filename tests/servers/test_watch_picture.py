"""`steptime watch` in a real pseudo-terminal."""

import contextlib
import html
import os
import pty

import pytest

from tests.support import eventually, launch, script

pytestmark = pytest.mark.servers
COLOURS = {"default": "#ddd", "brown": "#e5c07b", "green": "#98c379", "cyan": "#56b6c2"}
JOB = """
    import itertools, time, otel_steptime as st
    st.setup("resnet18", run_dir="run")
    class Loader(list):
        def __iter__(self):
            return (time.sleep(0.02 + 0.05 * (60 < n < 100)) for n in itertools.count())
    for _ in st.steps(Loader([0] * 5000), samples=32):
        for name, seconds in (("forward", 0.015), ("backward", 0.025), ("optimizer", 0.004)):
            with st.section(name):
                time.sleep(seconds)
"""


def test_it_redraws_one_screen(tmp_path, page, picture):
    import pyte  # which only the `dev` extra has

    screen, (ours, theirs) = pyte.Screen(80, 24), pty.openpty()
    stream, env = pyte.ByteStream(screen), {"TERM": "xterm", "LC_ALL": "C.UTF-8", "COLUMNS": "80"}

    def shows(*words):
        stream.feed(os.read(ours, 1 << 16))
        return all(word in "".join(screen.display) for word in words)

    with contextlib.ExitStack() as stack:
        watch = launch("-m", "otel_steptime", "watch", tmp_path / "run", stdout=theirs, env=env)
        stack.enter_context(watch), stack.callback(watch.kill)
        eventually(lambda: shows("Waiting: there is no folder"))
        job = stack.enter_context(launch(script(tmp_path, JOB), cwd=tmp_path))
        stack.callback(job.kill)
        eventually(
            lambda: shows("running", "waits for data") and "".join(screen.display).count("█") > 9,
            90,
        )
        assert "".join(screen.display).count("steptime") == 1 and screen.cursor.y < 23
        rows = [
            "".join(
                f'<span style="color:{COLOURS.get(cell.fg, "#ddd")};'
                f'font-weight:{400 + 300 * cell.bold}">'
                f"{html.escape(cell.data)}</span>"
                for cell in map(screen.buffer[y].__getitem__, range(80))
            )
            for y in range(screen.cursor.y)
        ]
        style = "background:#1e2127;padding:14px;width:max-content;font:14px 'DejaVu Sans Mono'"
        page.set_content(f'<pre style="{style}">{"<br>".join(rows)}</pre>')
        page.locator("pre").screenshot(path=picture("watch.png"))
        job.kill()
        eventually(lambda: shows("silent"), 20)
