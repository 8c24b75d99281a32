"""Runs a script in a page, in headless Chromium or else in the Firefox that `make test` has fetched."""

import contextlib
import html
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

CHROMIUM = "chromium", "chromium-browser", "google-chrome"
SECONDS = 120
_HELPERS = "const all = (s) => [...document.querySelectorAll(s)], texts = (s) => all(s).map((e) => e.textContent);"


def in_browser(path, script):
    """What the script returns, in the loaded page."""
    chromium = next(filter(None, map(shutil.which, CHROMIUM)), None)
    result = f"JSON.stringify((() => {{ {_HELPERS} {script} }})())"
    ending = f"document.body.textContent = {result}" if chromium else _printing(result)
    (probed := path.with_name("probed.html")).write_text(f"{path.read_text()}<script>{ending}</script>")
    (profile := path.with_name("profile")).mkdir(exist_ok=True)
    return json.loads(_in_chromium(chromium, probed, profile) if chromium else _in_firefox(probed, profile))


def _in_chromium(chromium, page, profile):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync window-size=1500,1000 dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=SECONDS).stdout
    return html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])


def _printing(result):
    return f"try {{ dump(`result: ${{{result}}}\\n`) }} catch (error) {{ dump(`result: ${{error}}\\n`) }}"


def _in_firefox(page, profile):
    firefox = shutil.which("firefox", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    assert firefox, "These tests need a browser. `make test` gets one, or put Chromium on PATH."
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"browser.dom.window.dump.enabled": True, **_without_network(closed.getsockname()[1])}
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in settings.items())
        (profile / "user.js").write_text("".join(lines))
        command = [firefox, "--headless", "--no-remote", "--profile", profile, page.as_uri()]
        sizes = {"MOZ_HEADLESS_WIDTH": "1500", "MOZ_HEADLESS_HEIGHT": "1000"}
        environment = os.environ | sizes | {"HOME": str(profile)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, process_group=0) as process:

            def end():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            (timer := threading.Timer(SECONDS, end)).start()
            try:
                printed = next((line for line in process.stdout if line.startswith("result: ")), None)
            finally:
                timer.cancel()
                end()
    assert printed, "Firefox ended before it ran the script."
    return printed.removeprefix("result: ")


def _without_network(port):
    """Whatever Firefox asks for by itself goes to a proxy that refuses it."""
    proxy = {"type": 1, "failover_direct": False, "allow_bypass": False}
    proxy |= {"http": "127.0.0.1", "http_port": port, "ssl": "127.0.0.1", "ssl_port": port}
    settings = {f"proxy.{name}": value for name, value in proxy.items()}
    settings |= {"dns.disabled": True, "trr.mode": 5, "connectivity-service.enabled": False}
    return {f"network.{name}": value for name, value in settings.items()}
